kvstore_module(device
  SOURCES copier.cc copy.cc device.cc launch_list.cc pinned_memory.cc polling.cc stream.cc watcher.cc
  CUDA_SOURCES cublas.cc cuda_driver.cc
  DEPS kv_base)

if(KVSTORE_WITH_CUDA)
  target_compile_definitions(kv_device PUBLIC KVSTORE_WITH_CUDA)
  # The static runtime looks for a driver only when it is first called.
  target_link_libraries(kv_device PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(kv_device PRIVATE no_cuda.cc)
endif()
