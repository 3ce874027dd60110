#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/shared_arena.h"
#include "kvstore/registry.h"
#include "kvstore/van.h"

namespace kvstore {

// How a GuardedVan's dialer starts: with so many messages, each a header of at most that size.
inline constexpr int kGreetings = 2;
inline constexpr std::size_t kMaxGreetingBytes = 128;

// One that is to be `guarded` reads nothing larger from a caller before those.
std::unique_ptr<Van> MakeTcpVan(bool guarded = false);
// With a secret, it talks only to peers that have the same, and encrypts everything.
std::unique_ptr<Van> MakeZmqVan(const std::string& secret = "");

// Between processes of one host. Listen ignores its argument and returns a random name. Connecting
// to it from another host, network namespace or user fails at once, which is how callers find out.
std::unique_ptr<Van> MakeShmVan();
// The same, but the peers read bodies that lie in `arena` in place. It may be null. The van of a
// later lane is made here too, since it can have an arena of its own: its Listen takes lane 0's
// name.
std::unique_ptr<Van> MakeLendingShmVan(std::shared_ptr<SharedArena> arena, int lane = 0);

class VanCatalog {
 public:
  // The van that KVSTORE_VAN names: "tcp", "zmq" or a registered one.
  static absl::StatusOr<std::unique_ptr<Van>> MakeNetworkVan(const Registry& registry,
                                                             const std::string& name,
                                                             const std::string& secret = "");
};

}  // namespace kvstore
