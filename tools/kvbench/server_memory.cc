#include "server_memory.h"

#include <sys/stat.h>

#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvbench {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kBytesInAStatBlock = 512;

fs::path FolderOf(pid_t process) { return fs::path("/proc") / std::to_string(process); }

[[noreturn]] void FailAsGone(pid_t process) {
  throw std::runtime_error("process " + std::to_string(process) + " ended while it was measured.");
}

bool PlaysInOurJob(const fs::path& process, const std::string& role) {
  const char* port = std::getenv("DMLC_PS_ROOT_PORT");
  const std::string our_port = std::string("DMLC_PS_ROOT_PORT=") + (port != nullptr ? port : "");
  std::ifstream environment(process / "environ");
  int signs = 0;
  for (std::string variable; std::getline(environment, variable, '\0');) {
    signs += variable == "DMLC_ROLE=" + role || variable == our_port ? 1 : 0;
  }
  return signs == 2;
}

std::int64_t PrivateMemory(pid_t process) {
  std::ifstream status(FolderOf(process) / "status");
  std::string word;
  while (status >> word && word != "RssAnon:") {
  }
  std::int64_t kibibytes = 0;
  if (!(status >> kibibytes)) FailAsGone(process);
  return kibibytes << 10;
}

// A process holds its peers' arenas too, but maps only its own for writing.
std::set<ino_t> OwnArenas(pid_t process) {
  std::set<ino_t> arenas;
  std::ifstream mappings(FolderOf(process) / "maps");
  for (std::string line; std::getline(mappings, line);) {
    if (line.find("/memfd:kvstore-arena ") == std::string::npos) continue;
    std::string range, access, offset, device;
    ino_t inode = 0;
    std::istringstream(line) >> range >> access >> offset >> device >> inode;
    if (access == "rw-s") arenas.insert(inode);
  }
  return arenas;
}

std::int64_t ArenaMemory(pid_t process) {
  std::set<ino_t> uncounted = OwnArenas(process);
  std::int64_t bytes = 0;
  for (const fs::path& descriptor : fs::directory_iterator(FolderOf(process) / "fd")) {
    struct stat file = {};
    if (stat(descriptor.c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
        uncounted.erase(file.st_ino) == 1) {
      bytes += file.st_blocks * kBytesInAStatBlock;
    }
  }
  return bytes;
}

}  // namespace

std::vector<pid_t> ProcessesOf(const std::string& role) {
  std::vector<pid_t> processes;
  for (const fs::path& folder : fs::directory_iterator("/proc")) {
    // Not a link, such as /proc/self.
    if (PlaysInOurJob(folder, role) && !fs::is_symlink(folder)) {
      processes.push_back(std::stoi(folder.filename()));
    }
  }
  return processes;
}

std::vector<pid_t> AllProcessesOf(const std::string& role, int count) {
  std::vector<pid_t> processes = ProcessesOf(role);
  if (std::ssize(processes) == count) return processes;
  throw std::runtime_error("not every " + role + " is on this host. Start the job with kvlaunch.");
}

std::int64_t OwnMemory(pid_t process) { return PrivateMemory(process) + ArenaMemory(process); }

std::int64_t VanMemory(pid_t process) {
  std::ifstream mappings(FolderOf(process) / "smaps");
  std::int64_t bytes = 0;
  for (std::string word; mappings >> word;) {
    if (word != "/memfd:kvstore") continue;
    while (mappings >> word && word != "Rss:") {
    }
    if (std::int64_t kibibytes = 0; mappings >> kibibytes) bytes += kibibytes << 10;
  }
  return bytes;
}

std::chrono::nanoseconds ProcessorTime(pid_t process) {
  clockid_t clock = 0;
  timespec time = {};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    FailAsGone(process);
  }
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace kvbench
