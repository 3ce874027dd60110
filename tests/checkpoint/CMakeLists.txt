add_library(checkpoint_samples STATIC samples.cc)
target_compile_options(checkpoint_samples PRIVATE -O0)
target_include_directories(checkpoint_samples PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(checkpoint_samples PUBLIC kv_checkpoint)

add_executable(save_sample save_sample.cc)
set_target_properties(save_sample PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_include_directories(save_sample PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(save_sample PRIVATE checkpoint_samples)

kvstore_test(checkpoint_test
  SOURCES crash_test.cc damage_test.cc file_calls.cc history_test.cc nan_test.cc read_test.cc
          save_test.cc table_test.cc
  DEPS checkpoint_samples)
target_compile_definitions(checkpoint_test PRIVATE
  KVSTORE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# For file_calls.h.
foreach(call fsync mkdir open pwrite rename rmdir unlink)
  target_link_options(checkpoint_test PRIVATE LINKER:--wrap=${call})
endforeach()
