#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "compat/ps/packet_stream.h"
#include "kvstore/van.h"

namespace kvstore::pslite {

// Wraps a van and diverts the messages of ps-lite packets to a sink, since an event loop decodes
// only its own kinds of message. Links wraps each of its vans in one, and polls it on its thread.
class PacketVan final : public Van, private Van::Receiver {
 public:
  using Sink = std::function<void(Connection from, const Message& message)>;

  PacketVan(std::unique_ptr<Van> van, Sink sink) : van_(std::move(van)), sink_(std::move(sink)) {}

  std::string Listen(const std::string& address) override { return van_->Listen(address); }
  Connection Connect(const std::string& address) override { return van_->Connect(address); }
  void Send(Connection to, Message message) override { van_->Send(to, std::move(message)); }
  void Disconnect(Connection connection) override { van_->Disconnect(connection); }
  int PrepareToSleep() override { return van_->PrepareToSleep(); }

  bool Poll(Van::Receiver& receiver) override {
    loop_ = &receiver;
    return van_->Poll(*this);
  }

 private:
  Buffer Place(Connection from, std::string_view header, std::size_t size) override {
    return loop_->Place(from, header, size);
  }

  void OnMessage(Connection from, Message message) override {
    if (IsOfPacket(message.header)) return sink_(from, message);
    loop_->OnMessage(from, std::move(message));
  }

  void OnLost(Connection connection, std::string_view reason) override {
    loop_->OnLost(connection, reason);
  }

  std::unique_ptr<Van> van_;
  Sink sink_;
  Van::Receiver* loop_ = nullptr;
};

}  // namespace kvstore::pslite
