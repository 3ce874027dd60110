#pragma once

#include <cublas_v2.h>

#include <mutex>

#include "device/driver.h"

namespace kvstore {

// Matrix products on one GPU, through cuBLAS, which is loaded on first use. The CUDA driver calls
// it for MatMul, on any thread, with that GPU current. Failures throw Error.
class Cublas {
 public:
  void Multiply(const Stream& stream, const MatrixProduct& product);

 private:
  std::mutex mutex_;
  // The first product creates the handle. It is never destroyed, which would wait for the GPU.
  cublasHandle_t handle_ = nullptr;
};

}  // namespace kvstore
