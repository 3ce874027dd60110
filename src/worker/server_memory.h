#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "protocol/job_map.h"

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
  // Whether they fit beside what the servers hold by their `replies`, once `freed` has gone. Adds
  // what the replies say is needed.
  absl::Status CheckRoom(const std::string& what, std::span<const proto::Control> replies,
                         const ServerMemory* freed = nullptr) const;
  // Whether the others have room for a dead server's shards, if those spread evenly.
  absl::Status CheckSurvivesADeath() const;

 private:
  std::int64_t NeedOf(ServerId server) const { return by_server_[server] + working_; }

  std::shared_ptr<const JobMap> map_;
  std::vector<std::int64_t> by_server_;
  std::int64_t working_ = 0;
  // Over all servers.
  std::int64_t one_copy_ = 0;
  std::int64_t waiting_ = 0;
};

}  // namespace kvstore
