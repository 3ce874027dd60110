find_package(GTest REQUIRED)

foreach(folder support base ndarray van updater table checkpoint protocol sim core gpu mlp sparse_lr
               fuzz jobs c_api ps)
  add_subdirectory(${folder})
endforeach()
if(KVSTORE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
