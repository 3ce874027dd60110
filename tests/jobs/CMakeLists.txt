foreach(program IN ITEMS limited scenario)
  add_executable(${program} ${program}.cc)
  set_target_properties(${program} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_link_libraries(${program} PRIVATE kvstore::kvstore)
endforeach()

add_subdirectory(survivor)
