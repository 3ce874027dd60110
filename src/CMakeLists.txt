add_library(kvstore SHARED)
add_library(kvstore::kvstore ALIAS kvstore)
target_compile_features(kvstore PUBLIC cxx_std_20)
target_include_directories(kvstore PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(kvstore PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(kvstore PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Each folder depends only on those before it, and the three roles never on each other.
foreach(module base device ndarray van protocol updater table checkpoint node status scheduler
               server worker service c_api)
  add_subdirectory(${module})
endforeach()

add_subdirectory(compat/ps)
