#include <iostream>

#include "absl/strings/numbers.h"
#include "base/job_file.h"
#include "base/status.h"
#include "commands.h"
#include "glog/logging.h"
#include "node/scheduler_client.h"

namespace kvctl {

absl::Status DrainServer(const Arguments& arguments) {
  int rank = 0;
  if (!absl::SimpleAtoi(arguments.operands[1], &rank)) {
    return absl::InvalidArgumentError("'" + arguments.operands[1] +
                                      "' is not a rank. Give a server's number, such as 1.");
  }
  FLAGS_logtostderr = true;
  google::InitGoogleLogging("kvctl");
  const absl::StatusOr<kvstore::Config> config = kvstore::ReadJobFile(arguments.operands[0], {});
  KV_RETURN_IF_ERROR(config.status());
  kvstore::SchedulerClient scheduler(*config, kvstore::ThisMachine());
  KV_RETURN_IF_ERROR(scheduler.Join({}).status());
  kvstore::proto::Control request;
  request.mutable_drain()->set_rank(rank);
  KV_RETURN_IF_ERROR(scheduler.Ask(request).status());
  std::cout << "server " << rank << " has left the job\n";
  return absl::OkStatus();
}

}  // namespace kvctl
