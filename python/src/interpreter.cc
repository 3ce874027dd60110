#include "interpreter.h"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <exception>
#include <optional>

#include "kvstore/error.h"
#include "kvstore/interrupt.h"

namespace kvstore::python {
namespace {

std::atomic<Kept*> queued = nullptr;
std::atomic<int> fork_depth = 0;

// The exception that this thread's innermost WithoutGil is to raise.
thread_local std::optional<nb::python_error>* to_raise = nullptr;

// An exiting interpreter ends the other threads when they ask for the GIL, with pthread_exit.
// Unwinding them would abort the process, so they sleep until it is gone.
template <typename Work>
void SleepIfEnded(const Work& work) {
  try {
    work();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

bool SignalHandlerRaises(PyThreadState* thread) {
  SleepIfEnded([thread] {
    PyEval_RestoreThread(thread);
    if (!to_raise->has_value() && PyErr_CheckSignals() != 0) to_raise->emplace();
    PyEval_SaveThread();
  });
  return to_raise->has_value();
}

}  // namespace

void RunWithoutGil(const std::function<void()>& work, const Cancellation* cancelled) {
  std::optional<nb::python_error> raised;
  auto* const outer = std::exchange(to_raise, &raised);
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    const InterruptScope scope([thread, cancelled] {
      return (cancelled != nullptr && *cancelled) || SignalHandlerRaises(thread);
    });
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  SleepIfEnded([thread] { PyEval_RestoreThread(thread); });
  to_raise = outer;
  Kept::DestroyQueued();
  if (raised) throw std::move(*raised);
  if (failure) std::rethrow_exception(failure);
}

void WithGil(const std::function<void()>& work) {
  if (Py_IsInitialized() == 0) throw Error(ErrorCode::kAborted, "Python has exited.");
  std::optional<std::string> failure;
  SleepIfEnded([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      work();
    } catch (nb::python_error& error) {
      failure = nb::type_name(error.type()).c_str();
      if (to_raise != nullptr && !to_raise->has_value()) to_raise->emplace(std::move(error));
    } catch (const std::exception& error) {
      failure = error.what();
    }
    PyGILState_Release(state);
  });
  if (failure) throw Error(ErrorCode::kAborted, *failure);
}

void Kept::Queue(Kept* kept) {
  kept->next_ = queued;
  while (!queued.compare_exchange_weak(kept->next_, kept)) {
  }
}

void Kept::DestroyQueued() {
  if (queued.load(std::memory_order_relaxed) == nullptr) return;
  for (Kept* kept = queued.exchange(nullptr); kept != nullptr;) {
    delete std::exchange(kept, kept->next_);
  }
}

void Kept::ForgetQueued() { queued = nullptr; }

void WatchForks() {
  pthread_atfork(nullptr, nullptr, [] {
    ++fork_depth;
    // Some are on GPUs, which a child must not touch.
    Kept::ForgetQueued();
  });
}

int ForkDepth() { return fork_depth; }

void ThrowForked() {
  throw Error(ErrorCode::kFailedPrecondition,
              "this is a forked child of the process that opened the store, and cannot use it. Use "
              "it in the parent, or call kvstore.connect here to read its keys.");
}

void Refuse(const std::string& message) { throw Error(ErrorCode::kInvalidArgument, message); }

nb::str ToStr(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is given.
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

}  // namespace kvstore::python
