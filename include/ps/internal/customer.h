#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kvstore/export.h"
#include "ps/sarray.h"

namespace ps {
namespace shim {

// A request or a response, between two nodes.
struct Packet {
  enum class Kind : unsigned char { kSimple, kPush, kPull, kPushPull };

  Kind kind = Kind::kSimple;
  bool is_request = false;
  // The other node: the recipient of a packet being sent, or the sender of one that has arrived.
  int peer = 0;
  int app_id = 0;
  // The requester's customer id, in a response too.
  int customer_id = 0;
  int timestamp = 0;
  int head = 0;
  int priority = 0;
  SArray<char> keys;
  // The values, or the body of a SimpleApp's request or response.
  SArray<char> vals;
  SArray<char> lens;
};

enum class Event { kSimpleRequest, kSimpleResponse, kKVRequest };
using Handler = std::function<void(const Packet&)>;
using Finisher = std::function<void(const std::vector<Packet>& responses)>;

}  // namespace shim

// An app's end of the job: its address, its thread and its unfinished requests. SimpleApp
// and its subclasses own one each, and call it from any of the program's threads.
class KVSTORE_API Customer {
 public:
  ~Customer();

  int app_id() const { return app_id_; }
  int customer_id() const { return customer_id_; }
  int id() const { return app_id_; }

  void WaitRequest(int timestamp);

 private:
  friend class SimpleApp;
  template <typename Val>
  friend class KVWorker;
  template <typename Val>
  friend class KVServer;

  struct State;

  Customer(int app_id, int customer_id);

  void SetHandler(shim::Event event, shim::Handler handler);
  // `finish` may be empty. With `has_callback`, the program may be waiting without Wait, so the
  // deadline starts with this call.
  int Send(std::vector<shim::Packet> requests, shim::Finisher finish, bool has_callback);
  void Respond(shim::Packet response);
  // Handles what has arrived, and ends the thread. Idempotent.
  void Close();

  int app_id_;
  int customer_id_;
  std::unique_ptr<State> state_;
};

}  // namespace ps
