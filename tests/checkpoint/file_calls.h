#pragma once

#include <functional>
#include <string>

namespace kvstore {

// While it lives, runs `hook` before each call by which this thread opens or changes a file. The
// hook may block, and returns 0 or an errno with which the call fails. Calls that the hook makes
// are not hooked. fsync goes no further than the hook, since only a power cut could tell.
class FileCallHook {
 public:
  using Hook = std::function<int(const std::string& call, const std::string& path)>;

  explicit FileCallHook(Hook hook);
  FileCallHook(const FileCallHook&) = delete;
  ~FileCallHook();

 private:
  Hook hook_;
};

// Runs `action` before the call numbered `number`, from 0.
inline FileCallHook::Hook AtCall(int number, const std::function<int()>& action) {
  return
      [=](const std::string&, const std::string&) mutable { return number-- == 0 ? action() : 0; };
}

}  // namespace kvstore
