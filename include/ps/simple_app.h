#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ps/base.h"
#include "ps/internal/customer.h"
#include "ps/internal/postoffice.h"

namespace ps {

// A request or a response.
struct SimpleData {
  int head;
  std::string body;
  // A node id.
  int sender;
  int timestamp;
  // The requester's customer id.
  int customer_id;
};

// Requests of a number and a string, between the apps of one `app_id` on any nodes. An app has one
// thread, which runs its handlers and callbacks one at a time. If one throws, the job fails.
// Thread-safe. An app may be made before Start, and may outlive Finalize.
class SimpleApp {
 public:
  using Handle = std::function<void(const SimpleData& received, SimpleApp* app)>;

  // A worker gets requests at the requester's `customer_id`, and other nodes at `app_id`.
  SimpleApp(int app_id, int customer_id) : obj_(new Customer(app_id, customer_id)) {}
  explicit SimpleApp(int app_id) : SimpleApp(app_id, app_id) {}
  // Handles the requests that have arrived before it returns.
  virtual ~SimpleApp() {
    // Handlers use obj_, so they must have finished before it is destroyed.
    obj_->Close();
    delete obj_;
  }
  SimpleApp(const SimpleApp&) = delete;
  SimpleApp& operator=(const SimpleApp&) = delete;

  // Sends to a node, or to each node of a group, this one included. Returns a timestamp, and blocks
  // only as a KVWorker's calls do.
  virtual int Request(int head, const std::string& body, int recipients) {
    std::vector<shim::Packet> requests;
    shim::Packet request = Pack(head, body);
    for (const int node : Postoffice::Get()->GetNodeIDs(recipients)) {
      request.peer = node;
      requests.push_back(request);
    }
    return obj_->Send(std::move(requests), nullptr, false);
  }

  // Returns when every recipient has responded, and the response handle or callback has run.
  virtual void Wait(int timestamp) { obj_->WaitRequest(timestamp); }

  // May be called after the handler has returned, and from any thread.
  void Response(const SimpleData& request, const std::string& body = "") {
    shim::Packet response = Pack(request.head, body);
    response.peer = request.sender;
    response.timestamp = request.timestamp;
    response.customer_id = request.customer_id;
    obj_->Respond(response);
  }

  // Without a request handle, each request gets an empty response.
  void set_request_handle(const Handle& handle) {
    obj_->SetHandler(shim::Event::kSimpleRequest, Adapt(handle));
  }
  virtual void set_response_handle(const Handle& handle) {
    obj_->SetHandler(shim::Event::kSimpleResponse, Adapt(handle));
  }

  virtual Customer* get_customer() { return obj_; }

 protected:
  Customer* obj_;

 private:
  static shim::Packet Pack(int head, const std::string& body) {
    shim::Packet packet;
    packet.head = head;
    packet.vals.CopyFrom(body.data(), body.size());
    return packet;
  }

  shim::Handler Adapt(const Handle& handle) {
    if (!handle) shim::Fail("a SimpleApp's handle is empty. Give it a function.");
    return [this, handle](const shim::Packet& packet) {
      handle(SimpleData{packet.head, std::string(packet.vals.begin(), packet.vals.end()),
                        packet.peer, packet.timestamp, packet.customer_id},
             this);
    };
  }
};

}  // namespace ps
