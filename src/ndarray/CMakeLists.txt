kvstore_module(ndarray
  SOURCES access.cc binary.cc convert.cc dlpack.cc dtype.cc float16_vectors.cc indexing.cc matmul.cc
          ndarray.cc random.cc reduce.cc storage.cc stream_order.cc transfer_index.cc unary.cc
          work.cc
  CUDA_SOURCES kernels.cu
  DEPS kv_device absl::function_ref PkgConfig::openblas)
target_include_directories(kv_ndarray SYSTEM PUBLIC ${DLPACK_INCLUDE_DIR})
