// Compiles the built-in optimizers for GPUs, for each type that they are used with.

#include "device/cuda_launch.cuh"
#include "updater/fused.h"
#include "updater/steps.h"

namespace kvstore {

#define KV_STEP_KERNEL(T, ...) KV_CUDA_JOINING_KERNEL(FusedKernel<T, ApplyStep<T, __VA_ARGS__>>)

#define KV_OPTIMIZER_KERNELS(T)                    \
  KV_STEP_KERNEL(T, AddStep<T>);                   \
  KV_STEP_KERNEL(T, SgdStep<T, false>);            \
  KV_STEP_KERNEL(T, SgdStep<T, true>);             \
  KV_STEP_KERNEL(T, AdamStep<T, false>);           \
  KV_STEP_KERNEL(T, AdamStep<T, true>);            \
  KV_STEP_KERNEL(T, AdagradStep<T>);               \
  KV_STEP_KERNEL(T, RmsPropStep<T, false, false>); \
  KV_STEP_KERNEL(T, RmsPropStep<T, false, true>);  \
  KV_STEP_KERNEL(T, RmsPropStep<T, true, false>);  \
  KV_STEP_KERNEL(T, RmsPropStep<T, true, true>);   \
  KV_STEP_KERNEL(T, FtrlStep<T>)
KV_OPTIMIZER_KERNELS(float);
KV_OPTIMIZER_KERNELS(double);
KV_STEP_KERNEL(std::uint32_t, AddStep<std::uint32_t>);
KV_STEP_KERNEL(std::uint64_t, AddStep<std::uint64_t>);

#define KV_REDUCTION_KERNELS(Stored)                                      \
  KV_CUDA_JOINING_KERNEL(FusedKernel<SumType<Stored>, StoreSum<Stored>>); \
  KV_CUDA_KERNEL(PickExtreme<Stored, false>);                             \
  KV_CUDA_KERNEL(PickExtreme<Stored, true>)
KV_REDUCTION_KERNELS(float);
KV_REDUCTION_KERNELS(double);
KV_REDUCTION_KERNELS(Float16);
KV_REDUCTION_KERNELS(BFloat16);
KV_REDUCTION_KERNELS(std::int32_t);
KV_REDUCTION_KERNELS(std::int64_t);

}  // namespace kvstore
