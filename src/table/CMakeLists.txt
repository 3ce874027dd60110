kvstore_module(table
  SOURCES block_access.cc first_value.cc growing_memory.cc partition.cc partition_update.cc patch.cc
          record_store.cc row_sum.cc
  DEPS kv_protocol kv_updater)
