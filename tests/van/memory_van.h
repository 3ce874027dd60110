#pragma once

// A van between threads of one process. It uses only the public headers, as a user's van would.

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvstore/error.h"
#include "kvstore/van.h"

namespace kvstore {

class MemoryVan final : public Van {
 public:
  // One lock guards the network and all its vans. It is never held while a receiver runs.
  struct Network {
    std::mutex mutex;
    std::map<std::string, MemoryVan*> listeners;
    Connection last_connection = 0;
    int last_port = 10000;
  };

  explicit MemoryVan(std::shared_ptr<Network> network) : network_(std::move(network)) {
    if (doorbell_ < 0) {
      throw Error(ErrorCode::kResourceExhausted, "no descriptor for a van. Raise ulimit -n.");
    }
  }

  ~MemoryVan() override {
    const std::lock_guard lock(network_->mutex);
    network_->listeners.erase(address_);
    for (auto& [connection, end] : ends_) HangUp(end);
    close(doorbell_);
  }

  MemoryVan(const MemoryVan&) = delete;
  MemoryVan& operator=(const MemoryVan&) = delete;

  std::string Listen(const std::string& address) override {
    const std::lock_guard lock(network_->mutex);
    std::string chosen = address;
    if (address.ends_with(":0")) {
      chosen.replace(chosen.size() - 1, 1, std::to_string(++network_->last_port));
    }
    if (!network_->listeners.try_emplace(chosen, this).second) {
      throw Error(ErrorCode::kUnavailable, chosen + " is taken. Choose another port.");
    }
    return address_ = chosen;
  }

  Connection Connect(const std::string& address) override {
    const std::lock_guard lock(network_->mutex);
    const Connection ours = ++network_->last_connection;
    End& end = ends_[ours] = {.shown = true};
    if (const auto found = network_->listeners.find(address); found != network_->listeners.end()) {
      end.peer = found->second;
      end.peer_connection = ++network_->last_connection;
      end.peer->ends_[end.peer_connection] = {.peer = this, .peer_connection = ours};
    } else {
      Post({.connection = ours, .loss = "no van listens at " + address + ". Start it first."});
    }
    return ours;
  }

  void Send(Connection to, Message message) override {
    // The peer may keep the body for ever, so it gets its own.
    const Buffer& body = message.body;
    auto copy = std::make_shared<std::vector<std::byte>>(body.data, body.data + body.size);
    message.body = {copy->data(), copy->size(), copy};
    const std::lock_guard lock(network_->mutex);
    if (const auto found = ends_.find(to); found != ends_.end() && found->second.peer != nullptr) {
      const End& end = found->second;
      end.peer->Post({.connection = end.peer_connection, .message = std::move(message)});
    }
  }

  void Disconnect(Connection connection) override {
    const std::lock_guard lock(network_->mutex);
    if (const auto found = ends_.find(connection); found != ends_.end()) {
      HangUp(found->second);
      ends_.erase(found);
    }
  }

  bool Poll(Receiver& receiver) override {
    int count = 0;
    for (; count < 64; ++count) {
      std::optional<Event> event = NextEvent();
      if (!event) break;
      if (event->loss) {
        receiver.OnLost(event->connection, *event->loss);
      } else {
        Deliver(event->connection, std::move(event->message), receiver);
      }
    }
    return count > 0;
  }

  int PrepareToSleep() override {
    const std::lock_guard lock(network_->mutex);
    eventfd_t rings = 0;
    eventfd_read(doorbell_, &rings);
    sleeping_ = inbox_.empty();
    return sleeping_ ? doorbell_ : -1;
  }

 private:
  struct End {
    MemoryVan* peer = nullptr;  // Null once the peer is gone.
    Connection peer_connection = 0;
    bool shown = false;
  };

  struct Event {
    Connection connection = 0;
    Message message;
    std::optional<std::string> loss;
  };

  // Under the lock.
  void Post(Event event) {
    inbox_.push_back(std::move(event));
    if (std::exchange(sleeping_, false)) eventfd_write(doorbell_, 1);
  }

  // Under the lock.
  static void HangUp(const End& end) {
    if (end.peer == nullptr) return;
    end.peer->ends_.at(end.peer_connection).peer = nullptr;
    end.peer->Post({.connection = end.peer_connection, .loss = "the peer closed the connection"});
  }

  // Skips what the receiver must not hear of.
  std::optional<Event> NextEvent() {
    const std::lock_guard lock(network_->mutex);
    while (!inbox_.empty()) {
      Event event = std::move(inbox_.front());
      inbox_.pop_front();
      const auto end = ends_.find(event.connection);
      if (end == ends_.end()) continue;
      const bool was_shown = std::exchange(end->second.shown, true);
      if (event.loss) ends_.erase(end);
      if (was_shown || !event.loss) return event;
    }
    return {};
  }

  void Deliver(Connection from, Message message, Receiver& receiver) {
    if (message.body.size > 0) {
      Buffer placed = receiver.Place(from, message.header, message.body.size);
      if (!IsKnown(from)) return;
      if (placed.size > 0) {
        std::copy_n(message.body.data, message.body.size, placed.data);
        message.body = std::move(placed);
      }
    }
    receiver.OnMessage(from, std::move(message));
  }

  bool IsKnown(Connection connection) const {
    const std::lock_guard lock(network_->mutex);
    return ends_.contains(connection);
  }

  const std::shared_ptr<Network> network_;
  const int doorbell_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  std::string address_;
  std::map<Connection, End> ends_;
  std::deque<Event> inbox_;
  bool sleeping_ = false;
};

// The factory's vans reach each other, and no others, by the "host:port" that Listen returned.
inline VanFactory MakeMemoryNetwork() {
  return [network = std::make_shared<MemoryVan::Network>()] {
    return std::make_unique<MemoryVan>(network);
  };
}

}  // namespace kvstore
