#include "checkpoint/file_calls.h"

#include <fcntl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstdarg>
#include <filesystem>
#include <utility>

namespace kvstore {
namespace {

thread_local FileCallHook::Hook* current_hook = nullptr;

bool Allows(const char* call, const std::string& path) {
  FileCallHook::Hook* hook = std::exchange(current_hook, nullptr);
  if (hook == nullptr) return true;
  const int error_number = (*hook)(call, path);
  current_hook = hook;
  errno = error_number;
  return error_number == 0;
}

std::string PathOf(int fd) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
}

}  // namespace

FileCallHook::FileCallHook(Hook hook) : hook_(std::move(hook)) { current_hook = &hook_; }
FileCallHook::~FileCallHook() { current_hook = nullptr; }

// The linker's --wrap chooses these names.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

int __real_mkdir(const char* path, mode_t mode);
int __real_open(const char* path, int flags, ...);
ssize_t __real_pwrite(int fd, const void* bytes, size_t size, off_t offset);
int __real_rename(const char* from, const char* to);
int __real_rmdir(const char* path);
int __real_unlink(const char* path);

int __wrap_fsync(int fd) { return Allows("fsync", PathOf(fd)) ? 0 : -1; }

int __wrap_mkdir(const char* path, mode_t mode) {
  return Allows("mkdir", path) ? __real_mkdir(path, mode) : -1;
}

int __wrap_open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return Allows("open", path) ? __real_open(path, flags, mode) : -1;
}

ssize_t __wrap_pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  return Allows("pwrite", PathOf(fd)) ? __real_pwrite(fd, bytes, size, offset) : -1;
}

int __wrap_rename(const char* from, const char* to) {
  return Allows("rename", to) ? __real_rename(from, to) : -1;
}

int __wrap_rmdir(const char* path) { return Allows("rmdir", path) ? __real_rmdir(path) : -1; }

int __wrap_unlink(const char* path) { return Allows("unlink", path) ? __real_unlink(path) : -1; }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace kvstore
