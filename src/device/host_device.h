#pragma once

// Marks arithmetic that is written once and compiled for both the CPU and the GPU. The kernels of
// ndarray and updater use it.
#ifdef __CUDACC__
#define KV_HOST_DEVICE __host__ __device__
#else
#define KV_HOST_DEVICE
#endif
