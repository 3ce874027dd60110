#pragma once

#include <cstdint>
#include <string>

#include "scheduler/monitor.h"

// Writes the job's status report. The scheduler calls it on its loop thread, for `kvctl status` and
// for each request to the status page.
namespace kvstore {

// What the scheduler knows of its own process.
struct Observer {
  std::string host;
  std::int64_t pid = 0;
  std::uint64_t resident_bytes = 0;
  Instant now;
  // The same moment, in seconds since 1970.
  double calendar = 0;
};

// The job's state as JSON, in the format of docs/reference/status.md. The status page, the
// metrics and `kvctl status` all show this.
std::string WriteReport(const Config& config, const Coordinator& job, const Monitor& monitor,
                        const Observer& observer);

}  // namespace kvstore
