# A library of its own, since ps-lite's interface needs what libkvstore rules out: one job for the
# whole process, and the right to end it.
add_library(kvstore_ps SHARED
  barriers.cc customer_impl.cc ps_coordinator.cc directory.cc flow_control.cc links.cc packet_stream.cc
  postoffice.cc session.cc settings.cc customer_router.cc)
add_library(kvstore::ps ALIAS kvstore_ps)
target_compile_features(kvstore_ps INTERFACE cxx_std_11)
target_compile_definitions(kvstore_ps PRIVATE DMLC_USE_GLOG=1)
target_include_directories(kvstore_ps PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/ps/fallback>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/ps/fallback>)
target_link_libraries(kvstore_ps PRIVATE kv_scheduler)
target_link_options(kvstore_ps PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,--as-needed)
set_target_properties(kvstore_ps PROPERTIES
  EXPORT_NAME ps
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ps TYPE INCLUDE)
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(kvstore-ps.pc.in kvstore-ps.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kvstore-ps.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
