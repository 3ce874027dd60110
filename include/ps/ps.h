#pragma once

// ps-lite's interface, on kvstore's transports and with its deadlines. docs/guides/migrating.md
// lists the differences. These headers are C++11, as ps-lite's programs are, and any failure in
// them throws dmlc::Error.

#include <functional>
#include <type_traits>

#include "ps/base.h"
#include "ps/kv_app.h"
#include "ps/simple_app.h"

namespace ps {

inline int NumWorkers() { return Postoffice::Get()->num_workers(); }
inline int NumServers() { return Postoffice::Get()->num_servers(); }
inline bool IsWorker() { return Postoffice::Get()->is_worker(); }
inline bool IsServer() { return Postoffice::Get()->is_server(); }
inline bool IsScheduler() { return Postoffice::Get()->is_scheduler(); }
// This process's rank within its role. It is known once Start has returned.
inline int MyRank() { return Postoffice::Get()->my_rank(); }

// Joins the job, and waits for every node to call it. A worker process may start several customers,
// each on its own thread, and each counts toward DMLC_NUM_WORKER.
inline void Start(int customer_id, const char* argv0 = nullptr) {
  Postoffice::Get()->Start(customer_id, argv0, true);
}

// Start without its barrier. It still waits until every node has joined.
inline void StartAsync(int customer_id, const char* argv0 = nullptr) {
  Postoffice::Get()->Start(customer_id, argv0, false);
}

// Leaves the job. Customer 0 also ends this process's part in it, and then runs the exit callback.
inline void Finalize(int customer_id, bool do_barrier = true) {
  Postoffice::Get()->Finalize(customer_id, do_barrier);
}

// Replaces any earlier exit callback.
inline void RegisterExitCallback(const std::function<void()>& callback) {
  Postoffice::Get()->RegisterExitCallback(callback);
}

// These overloads are for programs from before ps-lite had customer ids.
inline void Start(const char* argv0 = nullptr) { Start(0, argv0); }
inline void StartAsync(const char* argv0 = nullptr) { StartAsync(0, argv0); }
// A template, so that a customer id of any integer type picks the other overload.
template <typename Bool = bool>
typename std::enable_if<std::is_same<Bool, bool>::value>::type Finalize(Bool do_barrier = true) {
  Finalize(0, do_barrier);
}

}  // namespace ps
