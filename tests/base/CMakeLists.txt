kvstore_test(base_test
  SOURCES allocation_test.cc close_on_fork_test.cc config_test.cc memory_limits_test.cc
          threads_test.cc
  DEPS kv_base)
