kvstore_module(van
  SOURCES address.cc catalog.cc dialing.cc incoming_body.cc poller.cc
          shm_arenas.cc shm_mapping.cc shm_ring.cc shm_socket.cc shm_stream.cc
          shm_van.cc tcp_dialer.cc tcp_listener.cc tcp_socket.cc tcp_stream.cc tcp_van.cc
          zmq_curve.cc zmq_dialer.cc zmq_frames.cc zmq_handshake_probe.cc zmq_listener.cc
          zmq_socket.cc zmq_van.cc
  DEPS kv_base absl::function_ref PkgConfig::sodium PkgConfig::zmq)
