#pragma once

#include <cstddef>
#include <memory>

#include "base/config.h"
#include "kvstore/van.h"
#include "protocol/control.pb.h"

// Authentication and encryption of the connections between nodes, in a job with a secret. The
// scheduler issues the job's pass, a random key, and each lane and the ps library wrap their vans
// with it. A wrapped van is used on its event loop's thread.
namespace kvstore {

// What encryption takes from Message::kMaxHeaderBytes.
inline constexpr std::size_t kSealBytes = 25;

// Makes a new job's pass, which is empty if the job has no secret.
proto::Pass IssuePass(const Config& config);

// Returns a van that lets no message through, either way, before the peer has shown a token made
// from `pass`. After that it encrypts control messages, and with `seals_tensors` all others too.
// With an empty pass, returns `van`.
std::unique_ptr<Van> Guard(std::unique_ptr<Van> van, const proto::Pass& pass,
                           bool seals_tensors = false);

// Guards the network van that `config` names. It encrypts tensors if the pass asks for that.
std::unique_ptr<Van> GuardNetwork(std::unique_ptr<Van> van, const proto::Pass& pass,
                                  const Config& config);

}  // namespace kvstore
