# As ps-lite's programs are built: C++11, and nothing but kvstore::ps.
function(ps_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES
    CXX_STANDARD 11
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  target_compile_options(${name} PRIVATE -O0 -Wpedantic)
  target_link_libraries(${name} PRIVATE kvstore::ps)
endfunction()

ps_program(ps_scenario scenario.cc calls.cc faults.cc floods.cc)

ps_program(ps_with_glog glog_after.cc glog_before.cc)
set_target_properties(ps_with_glog PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(ps_with_glog PRIVATE USE_KEY32=1)
target_link_libraries(ps_with_glog PRIVATE PkgConfig::glog)
