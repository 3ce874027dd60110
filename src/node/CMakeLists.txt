kvstore_module(node
  SOURCES event_loop.cc listen.cc mailbox.cc member.cc rule_cache.cc
  DEPS kv_protocol kv_updater kv_van)
