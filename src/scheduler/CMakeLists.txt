kvstore_module(scheduler
  SOURCES admission.cc complaints.cc coordinator.cc failover.cc layout.cc meetings.cc monitor.cc
          recovery.cc repair_log.cc report.cc roster.cc scheduler.cc step_counts.cc trend.cc
  DEPS kv_node kv_status)
