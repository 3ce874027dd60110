#include <iostream>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "base/job_file.h"
#include "base/status.h"
#include "commands.h"
#include "glog/logging.h"
#include "node/scheduler_client.h"

namespace kvctl {

void DrainServer(const Arguments& arguments) {
  int rank = 0;
  if (!absl::SimpleAtoi(arguments.operands[1], &rank)) {
    throw std::invalid_argument("'" + arguments.operands[1] +
                                "' is not a rank. Give a server's number, such as 1.");
  }
  FLAGS_logtostderr = true;
  google::InitGoogleLogging("kvctl");
  const auto config = kvstore::ValueOrThrow(kvstore::ReadJobFile(arguments.operands[0], {}));
  kvstore::SchedulerClient scheduler(config, kvstore::ThisMachine());
  kvstore::ThrowIfError(scheduler.Join({}).status());
  kvstore::proto::Control request;
  request.mutable_drain()->set_rank(rank);
  kvstore::ThrowIfError(scheduler.Ask(request).status());
  std::cout << "server " << rank << " has left the job\n";
}

}  // namespace kvctl
