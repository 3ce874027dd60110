kvstore_module(ndarray
  SOURCES access.cc binary.cc convert.cc dtype.cc indexing.cc matmul.cc ndarray.cc random.cc
          reduce.cc storage.cc transfer_index.cc unary.cc
  DEPS kv_base absl::function_ref PkgConfig::openblas)
