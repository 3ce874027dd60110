set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/protocol/control.pb.cc ${generated}/protocol/control.pb.h
  COMMAND protobuf::protoc --cpp_out=${generated} --proto_path=${PROJECT_SOURCE_DIR}/src
          ${CMAKE_CURRENT_SOURCE_DIR}/control.proto
  DEPENDS control.proto
  VERBATIM)

kvstore_module(protocol
  SOURCES batch.cc codec.cc control.cc frame.cc job_map.cc key_spec.cc table_options.cc
          thread_count.cc
          ${generated}/protocol/control.pb.cc
  DEPS kv_ndarray protobuf::libprotobuf-lite)
target_include_directories(kv_protocol SYSTEM PUBLIC ${generated})
