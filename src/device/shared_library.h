#pragma once

#include <dlfcn.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "base/address_space.h"
#include "kvstore/error.h"

namespace kvstore {

// A library that is loaded for good when first needed. A machine with no GPU has none of NVIDIA's,
// and must still start. Failures throw kNotFound, and name `what`.
class SharedLibrary {
 public:
  SharedLibrary(const std::string& path, const char* what)
      : what_(what), handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) Fail();
  }

  template <typename Function>
  Function* Find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) Fail();
    return reinterpret_cast<Function*>(address);
  }

 private:
  [[noreturn]] void Fail() const {
    const std::string cause = dlerror();
    const char* install = "Install it, or add its folder to LD_LIBRARY_PATH.";
    // The loader gives no error number.
    const bool unmapped = cause.find(" map ") != std::string::npos;
    throw Error(ErrorCode::kNotFound, absl::StrCat("cannot load ", what_, " (", cause, "). ",
                                                   unmapped ? MemoryRemedy() : install));
  }

  const char* what_;
  void* handle_;
};

}  // namespace kvstore
