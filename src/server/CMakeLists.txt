kvstore_module(server
  SOURCES key_directory.cc server.cc shard_store.cc
  DEPS kv_node)
