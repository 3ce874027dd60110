// kvstored: a job's scheduler or one of its servers, as DMLC_ROLE says.

#include <sys/resource.h>

#include <exception>
#include <iostream>
#include <sstream>
#include <string>

#include "gflags/gflags.h"
#include "glog/logging.h"
#include "kvstore/kvstore.h"

DEFINE_string(plugin, "", "Shared libraries with updaters (kvstore/plugin.h), separated by commas");

namespace {

constexpr const char* kUsage =
    "Runs the scheduler or a server of a kvstore job.\n"
    "Usage: kvstored [--plugin=LIBRARY[,LIBRARY...]]\n"
    "Set DMLC_ROLE (scheduler or server), DMLC_NUM_WORKER, DMLC_NUM_SERVER, DMLC_PS_ROOT_URI and\n"
    "DMLC_PS_ROOT_PORT, or let kvlaunch start it.";

// Launchers restart a server that exits with kFailed, as a fenced one does, but not one that exits
// with kBadSetUp. python/kvstore/_restart_policy.py has the rule.
constexpr int kFailed = 1;
constexpr int kBadSetUp = 2;

int Fail(int status, const std::string& message) {
  std::cerr << "kvstored: " + message + "\n";
  return status;
}

// The usual soft limit of 1,024 is for programs that call select, and too low for a large job.
void RaiseLimitOnOpenFiles() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

DECLARE_bool(help);

int main(int argc, char** argv) {
  FLAGS_logtostderr = true;
  gflags::SetUsageMessage(kUsage);
  gflags::SetVersionString(KVSTORE_VERSION);
  gflags::ParseCommandLineNonHelpFlags(&argc, &argv, true);
  if (FLAGS_help) {
    std::cout << kUsage << '\n';
    return 0;
  }
  gflags::HandleCommandLineHelpFlags();
  if (argc > 1)
    return Fail(kBadSetUp, std::string("unexpected argument '") + argv[1] + "'. See --help.");
  google::InitGoogleLogging(argv[0]);
  RaiseLimitOnOpenFiles();

  int status_on_error = kBadSetUp;
  try {
    kvstore::Registry registry;
    std::istringstream plugins(FLAGS_plugin);
    for (std::string path; std::getline(plugins, path, ',');) registry.LoadPlugin(path);
    status_on_error = kFailed;
    if (kvstore::RunServiceRole(registry)) return 0;
    return Fail(
        kBadSetUp,
        "DMLC_ROLE must be scheduler or server; a worker is your own program. Set it, or start the "
        "job with kvlaunch.");
  } catch (const std::exception& error) {
    return Fail(status_on_error, error.what());
  }
}
