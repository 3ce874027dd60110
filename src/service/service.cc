// RunServiceRole, which plays the scheduler or a server until the job ends. kvstored, the bindings
// and users' own programs call it, and it blocks the calling thread.

#include <new>

#include "base/completion.h"
#include "base/config.h"
#include "base/status.h"
#include "kvstore/kvstore.h"
#include "scheduler/scheduler.h"
#include "server/server.h"

namespace kvstore {

bool RunServiceRole(const Registry& registry, const Options& config) {
  const Role role = ValueOrThrow(ReadRole(config)).value_or(Role::kWorker);
  if (role == Role::kWorker) return false;
  ThrowIfError(CheckMayBlock());
  const Config parsed = ValueOrThrow(ReadConfig(config));
  try {
    ThrowIfError(role == Role::kScheduler ? RunScheduler(parsed, ThisMachine())
                                          : RunServer(parsed, registry, ThisMachine()));
  } catch (const std::bad_alloc&) {
    ThrowIfError(CurrentExceptionStatus());
  }
  return true;
}

}  // namespace kvstore
