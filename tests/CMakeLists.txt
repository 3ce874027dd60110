find_package(GTest REQUIRED)

foreach(folder base ndarray van updater core mlp programs)
  add_subdirectory(${folder})
endforeach()
