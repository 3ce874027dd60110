// Programs that send far more than a window without waiting, for a job of two workers and two
// servers with KVSTORE_QUEUE_BYTES=1M.

#include <fstream>

#include "scenario.h"

namespace {

constexpr int kFloodRequests = 512;
constexpr std::size_t kFloodValues = 64 << 10;

// 128 MiB by default. Push copies the values, so the sender holds whatever it has queued.
int Flood(ps::KVWorker<float>& kv, int server, int requests = kFloodRequests,
          std::size_t size = kFloodValues) {
  const std::vector<float> values(size, 1);
  int last = 0;
  for (int i = 0; i < requests; ++i) last = kv.Push({KeyAt(server, 0)}, values);
  return last;
}

// It sleeps over the first request, so that senders get ahead of it on any machine.
FloatServer::ReqHandle SlowCounter(std::atomic<int>& count) {
  return [&count](const ps::KVMeta& meta, const Floats&, FloatServer* self) {
    if (count++ == 0) std::this_thread::sleep_for(std::chrono::milliseconds(700));
    self->Response(meta);
  };
}

void SayPeak() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.find("VmHWM") == 0) Say(line);
  }
}

// Worker 0 sends tiny requests from its own thread, and worker 1 large ones from a callback.
void SlowServers() {
  constexpr int kTinyRequests = 40000;
  std::atomic<int> count(0);
  const auto server = Serve<float>(1, SlowCounter(count));
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(1, 0);
    int last = 0;
    if (ps::MyRank() == 0) {
      last = Flood(kv, 1, kTinyRequests, 400);
    } else {
      kv.Wait(kv.Push({KeyAt(0, 0)}, {1}, {}, 0, [&] { last = Flood(kv, 0); }));
    }
    kv.Wait(last);
  }
  PassBarrier(kEveryone);
  if (ps::IsServer()) CHECK_EQ(count, ps::MyRank() == 0 ? kFloodRequests + 1 : kTinyRequests);
  SayPeak();
}

// Server 0 responds at once, and passes each request on to the slow server 1.
void Relay() {
  std::atomic<int> count(0);
  ps::KVWorker<float> onward(2, 7);
  const auto sink = Serve<float>(2, SlowCounter(count));
  int last = 0;
  const auto relay =
      Serve<float>(1, [&](const ps::KVMeta& meta, const Floats& request, FloatServer* self) {
        last = onward.ZPush({KeyAt(1, 0)}, request.vals);
        self->Response(meta);
      });
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(1, 0);
    kv.Wait(Flood(kv, 0, kFloodRequests / 2));
  }
  PassBarrier(kEveryone);
  if (ps::IsServer() && ps::MyRank() == 0) onward.Wait(last);
  PassBarrier(kEveryone);
  if (ps::IsServer() && ps::MyRank() == 1) CHECK_EQ(count, kFloodRequests);
  SayPeak();
}

// No request is answered until both workers have sent all of theirs.
void LateResponses() {
  constexpr std::size_t kEach = 32;
  std::vector<ps::KVMeta> round;
  const auto server =
      Serve<float>(1, [&](const ps::KVMeta& meta, const Floats&, FloatServer* self) {
        round.push_back(meta);
        if (round.size() < 2 * kEach) return;
        for (const ps::KVMeta& waiting : round) self->Response(waiting);
      });
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(1, 0);
    kv.Wait(Flood(kv, 0, kEach));
  }
  PassBarrier(kEveryone);
}

// Each server's handler floods the same handler of the server `distance` further on.
void Circle(int distance, bool waits) {
  constexpr int kEach = 16;
  std::atomic<int> count(0);
  Gate all_came;
  ps::KVWorker<float> onward(1, 7);
  const auto server =
      Serve<float>(1, [&](const ps::KVMeta& meta, const Floats&, FloatServer* self) {
        self->Response(meta);
        const int next = (ps::MyRank() + distance) % 2;
        if (meta.cmd == 1) {
          // Until both are in their handlers.
          PassBarrier(ps::kServerGroup);
          if (waits && ps::MyRank() == 1) {
            // Server 0 gets to this only after its flood.
            onward.Wait(Flood(onward, next, 1));
            Flood(onward, next, kEach - 1);
          } else {
            Flood(onward, next, kEach);
          }
        } else if (++count == kEach) {
          all_came.Open();
        }
      });
  if (ps::IsWorker() && ps::MyRank() == 0) {
    ps::KVWorker<float> kv(1, 0);
    kv.Wait(kv.Push({KeyAt(0, 0), KeyAt(1, 0)}, {1, 1}, {}, /*cmd=*/1));
  }
  if (ps::IsServer()) all_came.Await();
  // Not Meet, since a server's handler may still be in its own.
  ps::Finalize(0);
  std::_Exit(0);
}

// Server 1 has no such app, and leaves while the workers wait for it.
void RecipientLeaves() {
  if (ps::IsServer()) std::this_thread::sleep_for(std::chrono::milliseconds(300));
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(1, 0);
    Flood(kv, 1, 32);
  }
  ps::Finalize(0, false);
  std::_Exit(0);
}

void StuckHandler() {
  const auto server =
      Serve<float>(1, [](const ps::KVMeta&, const Floats&, FloatServer*) { Gate().Await(); });
  if (ps::IsWorker() && ps::MyRank() == 0) {
    ps::KVWorker<float> kv(1, 0);
    Flood(kv, 1);
  }
  PassBarrier(kEveryone);
}

}  // namespace

Scenarios Floods() {
  return {{"slow_servers", SlowServers},
          {"relay", Relay},
          {"late_responses", LateResponses},
          {"handlers_flood_each_other", [] { Circle(1, false); }},
          {"handler_floods_one_that_waits", [] { Circle(1, true); }},
          {"handlers_flood_themselves", [] { Circle(0, false); }},
          {"recipient_leaves", RecipientLeaves},
          {"stuck_handler", StuckHandler}};
}
