#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/stream.h"
#include "kvstore/buffer.h"
#include "protocol/key_spec.h"
#include "worker/call.h"

// Sums the gradients that a worker pushes for one key from several GPUs. Both backends use it when
// they start or run such a push, on the user's thread or the store's. Failures throw Error.
namespace kvstore {

// Copies gradients to a stream's device, unless they are there already. The addresses are valid for
// work that is queued in the stream while this object lives.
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

// Returns start(calls). If a call has several sources, it is alone, and gets their sum instead.
template <typename Start>
auto WithOneSource(std::span<Call> calls, const Start& start) {
  if (calls.empty() || calls.front().sources.size() < 2) return start(calls);
  Call summed = calls.front();
  const NDArray sum = SumOfList(*summed.key, summed.sources);
  summed.sources = One(sum);
  return start(std::span(&summed, 1));
}

}  // namespace kvstore
