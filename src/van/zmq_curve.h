#pragma once

#include <string>
#include <thread>
#include <zmq.hpp>

#include "van/sodium.h"

// CURVE authentication and encryption for the zmq van of a job with a secret. The van applies the
// keys to its sockets on its own thread, and starts a ZapHandler when it listens.
namespace kvstore {

// The two long-term key pairs of a job. Every node derives both from the secret.
struct CurveKeys {
  struct Pair {
    Key256 public_key;
    Key256 secret_key;
  };

  explicit CurveKeys(const std::string& secret);

  // These throw zmq::error_t.
  void SecureListener(zmq::socket_t& socket) const;
  void SecureDialer(zmq::socket_t& socket) const;

  Pair listener;
  Pair dialer;
};

// A context's ZAP handler, without which CURVE admits whoever knows the listener's public key. It
// has a thread of its own, so that a node that is too busy to poll can still be dialled.
class ZapHandler {
 public:
  // Throws Error.
  ZapHandler(zmq::context_t& context, const Key256& admitted);
  // Shuts the context down, so close its other sockets first.
  ~ZapHandler();
  ZapHandler(const ZapHandler&) = delete;
  ZapHandler& operator=(const ZapHandler&) = delete;

 private:
  zmq::context_t& context_;
  std::thread thread_;
};

}  // namespace kvstore
