#pragma once

#include <memory>

#include "device/driver.h"

namespace kvstore {

// Stands in for CUDA where there is no GPU. It is not one, and says nothing of CUDA or of speed.
//
// Each stream is a thread, which dawdles at random, so work that no event orders really races, and
// ThreadSanitizer sees it. An address carries its device's number in bits that make the CPU fault;
// a stream takes those off only for its own device. Freed memory is spoilt, and reused at once.
// Host memory is pinned by the rules of PinnedPages, and unpinning waits for every stream.
std::unique_ptr<Driver> MakeTestDriver(int gpus);

}  // namespace kvstore
