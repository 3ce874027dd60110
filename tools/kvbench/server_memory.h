#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace kvbench {

// This job's processes on this host that have the DMLC_ROLE `role`.
std::vector<pid_t> ProcessesOf(const std::string& role);
// Throws unless this host has all `count` of them.
std::vector<pid_t> AllProcessesOf(const std::string& role, int count);

// Resident bytes of private memory, plus the process's own arenas. What it maps of its peers'
// arenas is theirs. Quick enough to sample. Throws if the process is gone.
std::int64_t OwnMemory(pid_t process);

// Resident bytes of the shm van's segments, each of which both of its ends count.
std::int64_t VanMemory(pid_t process);

std::chrono::nanoseconds ProcessorTime(pid_t process);

}  // namespace kvbench
