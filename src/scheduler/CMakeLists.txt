kvstore_module(scheduler
  SOURCES coordinator.cc roster.cc scheduler.cc
  DEPS kv_node)
