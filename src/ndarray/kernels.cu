// Compiles the operations' kernels for GPUs, for each type that they are used with.

#include "device/cuda_launch.cuh"
#include "ndarray/conversion.h"
#include "ndarray/kernels.h"

namespace kvstore {

using std::int32_t, std::int64_t;

#define KV_FOR_FLOATS(KERNELS) \
  KERNELS(float);              \
  KERNELS(double)
#define KV_FOR_COMPUTE_TYPES(KERNELS) \
  KV_FOR_FLOATS(KERNELS);             \
  KERNELS(int32_t);                   \
  KERNELS(int64_t)
#define KV_FOR_ALL_TYPES(KERNELS) \
  KV_FOR_COMPUTE_TYPES(KERNELS);  \
  KERNELS(Float16);               \
  KERNELS(BFloat16)

#define KV_FLOAT_KERNELS(T)                            \
  KV_CUDA_KERNEL(kernels::Unary<arithmetic::Sqrt, T>); \
  KV_CUDA_KERNEL(kernels::Unary<arithmetic::Exp, T>);  \
  KV_CUDA_KERNEL(kernels::Unary<arithmetic::Log, T>);  \
  KV_CUDA_KERNEL(kernels::Uniform<T>);                 \
  KV_CUDA_KERNEL(kernels::RowSoftmax<T>)
KV_FOR_FLOATS(KV_FLOAT_KERNELS);

#define KV_ARITHMETIC_KERNELS(T)                                     \
  KV_CUDA_KERNEL(kernels::Unary<arithmetic::Negate, T>);             \
  KV_CUDA_KERNEL(kernels::Unary<arithmetic::Abs, T>);                \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Add, T>);      \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Subtract, T>); \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Multiply, T>); \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Divide, T>);   \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Maximum, T>);  \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Minimum, T>);  \
  KV_CUDA_KERNEL(kernels::RepeatingBinary<arithmetic::Greater, T>);  \
  KV_CUDA_KERNEL(kernels::RowArgMax<T>)
KV_FOR_COMPUTE_TYPES(KV_ARITHMETIC_KERNELS);

#define KV_STORAGE_KERNELS(T)                                        \
  KV_CUDA_KERNEL(kernels::Assign<T>);                                \
  KV_CUDA_KERNEL(kernels::SetOnes<T>);                               \
  KV_CUDA_KERNEL(kernels::TakeRows<T>);                              \
  KV_CUDA_KERNEL(kernels::Fold<kernels::Term::kElement, double, T>); \
  KV_CUDA_KERNEL(kernels::Fold<kernels::Term::kSquare, double, T>);  \
  KV_CUDA_KERNEL(Conversion<float, T>);                              \
  KV_CUDA_KERNEL(Conversion<double, T>);                             \
  KV_CUDA_KERNEL(Conversion<Float16, T>);                            \
  KV_CUDA_KERNEL(Conversion<BFloat16, T>);                           \
  KV_CUDA_KERNEL(Conversion<int32_t, T>);                            \
  KV_CUDA_KERNEL(Conversion<int64_t, T>)
KV_FOR_ALL_TYPES(KV_STORAGE_KERNELS);

KV_CUDA_KERNEL(kernels::Fold<kernels::Term::kElement, int32_t, int32_t>);
KV_CUDA_KERNEL(kernels::Fold<kernels::Term::kElement, int64_t, int64_t>);
KV_CUDA_KERNEL(EachLoop<Conversion<Float16, float>>);
KV_CUDA_KERNEL(EachLoop<Conversion<BFloat16, float>>);

}  // namespace kvstore
