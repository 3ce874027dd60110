#pragma once

#include "device/driver.h"

// Matrix products on the CPU. OpenBLAS is loaded for the first of them, since it starts a thread
// for each core and reserves 128 MiB for each thread. Thread-safe.
namespace kvstore {

// Throws Error if OpenBLAS is missing, or the address space has no room for it.
void MultiplyOnCpu(const MatrixProduct& product);

// Takes effect at the next product. Under `ulimit -v`, it may use fewer.
void SetOpenBlasThreads(int threads);

}  // namespace kvstore
