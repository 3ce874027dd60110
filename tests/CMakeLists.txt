find_package(GTest REQUIRED)

foreach(folder support base ndarray van updater checkpoint protocol sim core mlp jobs)
  add_subdirectory(${folder})
endforeach()
