add_executable(kvstored main.cc)
target_compile_definitions(kvstored PRIVATE KVSTORE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kvstored PRIVATE kvstore::kvstore PkgConfig::gflags PkgConfig::glog)
install(TARGETS kvstored)
