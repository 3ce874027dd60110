kvstore_test(ndarray_test
  SOURCES array_test.cc float16_vectors_test.cc ops_test.cc transfer_test.cc
  DEPS kv_ndarray)
