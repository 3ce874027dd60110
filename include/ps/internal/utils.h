#pragma once

// ps-lite's headers bring these in, and its programs count on that.
#include <algorithm>
#include <atomic>
#include <cassert>
#include <cinttypes>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <functional>
#include <iostream>
#include <limits>
#include <memory>
#include <mutex>
#include <queue>
#include <sstream>
#include <string>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "dmlc/logging.h"
#include "ps/internal/env.h"

#ifndef LL
#define LL LOG(ERROR)
#endif

#ifndef DISALLOW_COPY_AND_ASSIGN
#define DISALLOW_COPY_AND_ASSIGN(Type) \
  Type(const Type&) = delete;          \
  void operator=(const Type&) = delete;
#endif

namespace ps {

// A variable as a whole number, which is 0 if it holds something else.
template <typename Number>
Number GetEnv(const char* name, Number if_unset) {
  const char* text = Environment::Get()->find(name);
  return text != nullptr ? static_cast<Number>(std::strtoll(text, nullptr, 10)) : if_unset;
}

inline const char* GetEnv(const char* name, const char* if_unset) {
  const char* text = Environment::Get()->find(name);
  return text != nullptr ? text : if_unset;
}

// Names that are not ps-lite's go here. Programs say `using namespace ps`, and may have their own
// `internal` or `detail`.
namespace shim {

// These headers use no CHECK, whose meaning depends on what else a file includes.
template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  std::ostringstream message;
  static_cast<void>(std::initializer_list<int>{(message << parts, 0)...});
  throw dmlc::Error(message.str());
}

}  // namespace shim
}  // namespace ps
