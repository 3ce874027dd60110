kvstore_module(scheduler
  SOURCES admission.cc complaints.cc coordinator.cc failover.cc layout.cc meetings.cc recovery.cc repair_log.cc roster.cc
          scheduler.cc
  DEPS kv_node)
