#pragma once

#include <cstddef>

#include "device/stream.h"

// memcpy between any two devices. NDArray, the updaters and the local store call it, on any thread.
namespace kvstore {

// Copies between any two devices, in the order of `stream`, which is on a GPU of theirs if there is
// one. Blocks until the copy has ended if either side is the CPU's. The two sides may overlap only
// if both are. Throws Error.
void CopyBytes(const Stream& stream, Address to, Address from, std::size_t size);

// Copies between two addresses that are both on the stream's device.
inline void CopyWithin(const Stream& stream, std::byte* to, const std::byte* from,
                       std::size_t size) {
  CopyBytes(stream, {stream.device, to}, {stream.device, const_cast<std::byte*>(from)}, size);
}

}  // namespace kvstore
