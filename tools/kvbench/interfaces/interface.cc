// The C ABI through which native.py drives an Interface.

#include "interface.h"

#include <cstdlib>

#include "exit_status.h"

namespace kvbench {
namespace {

struct Session {
  std::unique_ptr<Interface> interface = OpenInterface();
  Calls calls;
};

// An exception cannot pass through Python's frames, and a clean exit would wait for the others.
template <typename Function>
void OrExit(const Function& function) {
  if (ExitStatusOf("kvbench", function) != 0) std::_Exit(1);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* KvbenchOpen(int* rank, int* ranks) {
  std::unique_ptr<Session> session;
  OrExit([&] { session = std::make_unique<Session>(); });
  *rank = session->interface->rank;
  *ranks = session->interface->ranks;
  return session.release();
}

// Replaces the calls of the last batch.
void KvbenchBind(void* handle, const Batch* batch) {
  Session& session = *static_cast<Session*>(handle);
  OrExit([&] { session.calls = session.interface->Bind(*batch); });
}

// Returns null if the interface lacks the call.
void* KvbenchFind(void* handle, const char* name) {
  Calls& calls = static_cast<Session*>(handle)->calls;
  const auto found = calls.find(name);
  return found == calls.end() ? nullptr : &found->second;
}

void KvbenchCall(void* call) { OrExit(*static_cast<Calls::mapped_type*>(call)); }

void KvbenchClose(void* handle) { delete static_cast<Session*>(handle); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace kvbench
