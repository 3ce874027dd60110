#pragma once

#include "device/driver.h"

// Matrix products on the CPU, which MatMul calls on any thread. OpenBLAS is loaded only for the
// first product, since it starts a thread for each core and reserves 128 MiB for each thread.
namespace kvstore {

// Throws Error if OpenBLAS is missing, or the address space has no room for it.
void MultiplyOnCpu(const MatrixProduct& product);

// Takes effect at the next product. Under `ulimit -v`, fewer threads may be used.
void SetOpenBlasThreads(int threads);

}  // namespace kvstore
