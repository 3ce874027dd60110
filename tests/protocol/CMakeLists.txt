# The wire format, and the three roles' state machines on scripted events.
kvstore_test(protocol_test
  SOURCES coordinator_test.cc layout_test.cc pipeline_test.cc shard_store_test.cc stranger_test.cc
          wire_test.cc
  DEPS test_cluster kv_service kv_worker)
