add_executable(scenario scenario.cc)
set_target_properties(scenario PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(scenario PRIVATE kvstore::kvstore)

add_subdirectory(survivor)
