kvstore_module(server
  SOURCES checkpoint_desk.cc follower.cc key_directory.cc primary.cc replicator.cc rounds.cc server.cc
          sessions.cc shard_store.cc
  DEPS kv_checkpoint kv_node)
