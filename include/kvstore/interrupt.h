#pragma once

#include <chrono>
#include <functional>

#include "kvstore/export.h"

namespace kvstore {

// Lets a front end end a wait, as for Ctrl-C. While this lives, the waits of the thread that made
// it call `interrupted` every 50 ms, and when a signal arrives. Once that returns true or throws,
// they all end. Only a GPU's queued work, and a local store's own, is still waited for.
//
// Most calls then throw kInterrupted and change nothing: transfers go on, and keep their arrays.
// But the other workers count on a distributed store's Init, Resume, Join, collective calls and
// Close, so there the worker gives up, as with KVStore::Abort. While one of those waits,
// `interrupted` is like a completion callback, and cannot wait itself.
//
// Scopes nest, and only the innermost counts.
class KVSTORE_API InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> interrupted);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  friend class Interruption;

  std::function<bool()> interrupted_;
  InterruptScope* outer_;
  // This is first set when a wait is about to sleep.
  std::chrono::steady_clock::time_point next_check_;
  bool fired_ = false;
};

}  // namespace kvstore
