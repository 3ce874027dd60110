#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/stream.h"
#include "kvstore/buffer.h"
#include "protocol/key_spec.h"
#include "worker/call.h"

// A push of a list, which has a gradient from each of a worker's GPUs. Failures throw Error.
namespace kvstore {

// The gradients as a stream's device sees them, for the work that it is given while this lives.
class Gathered {
 public:
  Gathered(const Stream& stream, std::span<const Address> gradients, std::size_t bytes);

  const std::vector<const std::byte*>& gradients() const { return gradients_; }

 private:
  std::vector<const std::byte*> gradients_;
  std::vector<Buffer> copies_;
};

// Sums a list in its order, on one of its devices. Waits for pulls into it, but not for a GPU.
NDArray SumOfList(const KeySpec& key, std::span<const NDArray> list);

// Returns start(calls), with a sole call's list of sources replaced by their sum.
template <typename Start>
auto WithOneSource(std::span<Call> calls, const Start& start) {
  if (calls.empty() || calls.front().sources.size() < 2) return start(calls);
  Call summed = calls.front();
  const NDArray sum = SumOfList(*summed.key, summed.sources);
  summed.sources = One(sum);
  return start(std::span(&summed, 1));
}

}  // namespace kvstore
