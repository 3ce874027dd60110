foreach(library c_plugin not_a_plugin)
  add_library(${library} MODULE c_plugin.c)
  target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${library} PRIVATE -pedantic)
  set_target_properties(${library} PROPERTIES
    C_STANDARD 99
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
endforeach()
target_compile_definitions(not_a_plugin PRIVATE kvstore_plugin=misspelt_entry_point)

kvstore_test(updater_test SOURCES built_in_test.cc user_updater_test.cc DEPS kv_updater)
add_dependencies(updater_test c_plugin not_a_plugin)
target_compile_definitions(updater_test PRIVATE
  C_PLUGIN="$<TARGET_FILE:c_plugin>"
  NOT_A_PLUGIN="$<TARGET_FILE:not_a_plugin>"
  NOT_A_LIBRARY="${CMAKE_CURRENT_LIST_FILE}")

kvstore_test(lamb_test SOURCES lamb_test.cc DEPS lamb_updater)
add_dependencies(lamb_test lamb_plugin)
target_compile_definitions(lamb_test PRIVATE LAMB_PLUGIN="$<TARGET_FILE:lamb_plugin>")
