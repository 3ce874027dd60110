kvstore_module(worker
  SOURCES dist_backend.cc engine.cc key_table.cc kvstore.cc local_backend.cc optimizer_table.cc
          pipeline.cc server_links.cc server_memory.cc
  DEPS kv_node)
