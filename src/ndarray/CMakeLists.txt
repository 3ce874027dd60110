kvstore_module(ndarray
  SOURCES access.cc binary.cc convert.cc dlpack.cc dtype.cc float16_vectors.cc indexing.cc matmul.cc
          ndarray.cc openblas.cc random.cc reduce.cc storage.cc stream_order.cc transfer_index.cc
          unary.cc work.cc
  CUDA_SOURCES kernels.cu
  DEPS kv_device absl::function_ref ${CMAKE_DL_LIBS})
target_include_directories(kv_ndarray SYSTEM PUBLIC ${DLPACK_INCLUDE_DIR})

# The first matrix product loads this module, and OpenBLAS with it.
add_library(kvstore_blas MODULE blas_module.c)
target_link_libraries(kvstore_blas PRIVATE PkgConfig::openblas)
add_dependencies(kvstore kvstore_blas)
install(TARGETS kvstore_blas LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
list(TRANSFORM openblas_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE openblas_headers)
set_source_files_properties(openblas.cc PROPERTIES
  COMPILE_DEFINITIONS KVSTORE_BLAS_MODULE="$<TARGET_FILE_NAME:kvstore_blas>"
  COMPILE_OPTIONS "${openblas_headers}")
