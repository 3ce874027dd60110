kvstore_module(worker
  SOURCES array_call.cc array_collectives.cc
          block_payloads.cc key_queues.cc send_queue.cc
          call.cc checkpoint_leader.cc client_lane.cc collectives.cc cpu_runner.cc
          dist_backend.cc engine.cc executor.cc key_table.cc kvstore.cc inflight_transfers.cc list_sum.cc local_backend.cc local_key.cc
          loaded_keys.cc memory_guard.cc
          optimizer_table.cc pipeline.cc control_requests.cc reader.cc refusals.cc row_transfer.cc
          server_memory.cc transfer.cc
  DEPS kv_checkpoint kv_node)
