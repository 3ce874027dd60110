/* This module exists to depend on OpenBLAS; see BlasPath in openblas.cc. The reference keeps the
   linker from dropping that dependency. */

#include <cblas.h>

__attribute__((visibility("default"))) const char* kvstore_blas_config(void) {
  return openblas_get_config();
}
