kvstore_module(service
  SOURCES service.cc
  DEPS kv_scheduler kv_server)
