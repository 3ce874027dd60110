kvstore_module(scheduler
  SOURCES admission.cc unreachable_reports.cc coordinator.cc failover.cc layout.cc barriers.cc monitor.cc
          recovery.cc repair_log.cc report.cc node_table.cc scheduler.cc step_counts.cc trend.cc
  DEPS kv_node kv_status)
