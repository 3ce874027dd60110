#pragma once

// ps-lite's programs get most of the standard library from here, and so do these.
#include "ps/ps.h"

constexpr int kEveryone = ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup;

using Floats = ps::KVPairs<float>;
using FloatServer = ps::KVServer<float>;
using Scenarios = std::vector<std::pair<std::string, void (*)()>>;

// Each runs on every node of a started job, and ends with a barrier.
Scenarios Calls();
// Each runs on every node of a started job, and makes it fail or waits for the test to.
Scenarios Faults();
// The same, with senders that outrun their recipients.
Scenarios Floods();

inline void Say(const std::string& line) { std::cout << line + "\n" << std::flush; }
inline void PassBarrier(int group) { ps::Postoffice::Get()->Barrier(0, group); }

// The key at `offset` in a server's range.
inline ps::Key KeyAt(int server, ps::Key offset) {
  return ps::Postoffice::Get()->GetServerKeyRanges()[server].begin() + offset;
}

template <typename Array, typename Element = int>
bool Holds(const Array& array, std::initializer_list<Element> expected) {
  return array.size() == expected.size() &&
         std::equal(expected.begin(), expected.end(), array.begin());
}

inline bool Throws(const char* text, const std::function<void()>& call) {
  try {
    call();
  } catch (const dmlc::Error& error) {
    if (std::strstr(error.what(), text) != nullptr) return true;
    throw;
  }
  return false;
}

// Opens once.
class Gate {
 public:
  void Open() {
    const std::lock_guard<std::mutex> lock(mutex_);
    open_ = true;
    opened_.notify_all();
  }
  void Await() {
    std::unique_lock<std::mutex> lock(mutex_);
    opened_.wait(lock, [this] { return open_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool open_ = false;
};

template <typename Val>
std::unique_ptr<ps::KVServer<Val>> Serve(int app_id,
                                         const typename ps::KVServer<Val>::ReqHandle& handle) {
  if (!ps::IsServer()) return nullptr;
  std::unique_ptr<ps::KVServer<Val>> server(new ps::KVServer<Val>(app_id));
  server->set_request_handle(handle);
  return server;
}
