#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/config.h"
#include "kvstore/van.h"

// Chooses the address at which a node listens, and the one that it tells its peers. The scheduler,
// servers and ps-lite nodes call this while they start, before the van goes to a loop's thread.
namespace kvstore {

struct Listening {
  std::string bound;
  // What peers are to connect to.
  std::string advertised;
};

// Makes a scheduler's or server's network van listen where `config` says. Names are retried until
// the timeout, because a cluster's DNS often learns them after the processes have started.
absl::StatusOr<Listening> Listen(Van& van, const Config& config);

}  // namespace kvstore
