#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "protocol/memory_budget.h"

namespace kvstore {

// What some keys would be charged on each server under one map. A worker uses it to refuse what
// does not fit, before any server has been asked to hold it.
class ServerMemory {
 public:
  explicit ServerMemory(std::shared_ptr<const JobMap> map);

  // A table counts with its max_bytes, and without that as empty.
  void Add(const KeySpec& key);

  // Whether the keys fit servers that hold nothing else. Every worker comes to the same answer.
  absl::Status CheckCapacity(const std::string& what) const;
  // What the servers have said of their room in `replies`, by server.
  struct Room {
    std::int64_t room = -kNoMemoryLimit;
    // For the request that they have answered.
    std::int64_t needed = 0;
  };
  using Rooms = std::map<ServerId, Room>;
  Rooms RoomsIn(std::span<const proto::Control> replies) const;
  // Whether the keys fit beside what the servers hold, once `freed` has gone.
  absl::Status CheckRoom(const std::string& what, const Rooms& rooms,
                         const ServerMemory* freed = nullptr) const;
  // Whether the others have room for a dead server's shards, if those spread evenly.
  absl::Status CheckSurvivesADeath() const;

 private:
  std::int64_t NeedOf(ServerId server) const { return by_server_[server] + working_; }

  std::shared_ptr<const JobMap> map_;
  // By id, and only for the live.
  std::map<ServerId, MemoryBudget> budgets_;
  std::vector<std::int64_t> by_server_;
  std::int64_t working_ = 0;
  // Over all servers.
  std::int64_t one_copy_ = 0;
  std::int64_t waiting_ = 0;
};

}  // namespace kvstore
