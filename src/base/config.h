#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/endpoint.h"
#include "base/time.h"
#include "kvstore/options.h"

namespace kvstore {

// Bits, so that a set of roles is a group. The values travel on the wire.
enum class Role : std::uint32_t { kScheduler = 1, kServer = 2, kWorker = 4 };

const char* NameOf(Role role);

// The variables of docs/configuration.md, checked.
struct Config {
  Role role = Role::kWorker;
  int num_workers = 1;
  int num_servers = 1;
  Endpoint scheduler;
  // What the launcher asked for.
  std::optional<int> rank;

  // Where a scheduler or server listens, and where workers find a server.
  Endpoint bind;
  Endpoint advertise;
  std::string interface;

  std::string van = "zmq";
  bool shm = true;
  Duration timeout = std::chrono::seconds(600);
  Duration heartbeat_timeout = std::chrono::seconds(4);
  std::optional<std::uint64_t> queue_bytes;
  std::optional<std::uint64_t> server_memory;
};

// Both read the environment, and prefer `overrides`.
absl::StatusOr<std::optional<Role>> ReadRole(const Options& overrides);
absl::StatusOr<Config> ReadConfig(const Options& overrides);

}  // namespace kvstore
