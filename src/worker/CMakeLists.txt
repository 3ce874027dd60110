kvstore_module(worker
  SOURCES checkpoint_leader.cc collectives.cc dist_backend.cc engine.cc key_table.cc kvstore.cc
          local_backend.cc optimizer_table.cc pipeline.cc questions.cc reader.cc server_memory.cc
  DEPS kv_checkpoint kv_node)
