add_library(test_device OBJECT pinned_pages.cc rig.cc test_device.cc)
target_include_directories(test_device PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_device PUBLIC kv_device)

# The same cases run on the test device and, with --cuda, on a real GPU.
kvstore_test(gpu_test
  SOURCES array_test.cc copy_watch.cc data_path_test.cc dlpack_test.cc gate.cc main.cc order_test.cc
          pinning_test.cc pipeline_test.cc store_test.cc
          ${PROJECT_SOURCE_DIR}/examples/lamb/lamb.cc
  DEPS test_cluster test_device kv_service kv_worker)
target_include_directories(gpu_test PRIVATE ${PROJECT_SOURCE_DIR}/examples/lamb)
add_dependencies(gpu_test c_plugin)
target_link_options(gpu_test PRIVATE LINKER:--wrap=memcpy,--wrap=memmove)
set(unpinned --no-pinning --gtest_filter=*Pinning*:*EveryPair*:*Lists*)
add_test(NAME gpu_test_unpinned COMMAND gpu_test ${unpinned})

if(KVSTORE_WITH_CUDA)
  target_sources(gpu_test PRIVATE gate_kernel.cu)
  target_link_libraries(gpu_test PRIVATE CUDA::cudart_static)
  add_test(NAME gpu_test_on_cuda COMMAND gpu_test --cuda)
  add_test(NAME gpu_test_unpinned_on_cuda COMMAND gpu_test --cuda ${unpinned})
  set_tests_properties(gpu_test_on_cuda gpu_test_unpinned_on_cuda PROPERTIES
    LABELS gpu SKIP_RETURN_CODE 77)
endif()

add_executable(mlp_on_test_device
  ${PROJECT_SOURCE_DIR}/examples/mlp/main.cc $<TARGET_OBJECTS:mlp_parts> install_test_device.cc)
set_target_properties(mlp_on_test_device PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
target_link_libraries(mlp_on_test_device PRIVATE
  scalar_log test_device kv_service kv_worker PkgConfig::gflags ZLIB::ZLIB)
