#include <algorithm>
#include <cstdlib>

#include "interface.h"
#include "ps/ps.h"

namespace kvbench {
namespace {

// Answers the requests of a round with their sum, once every worker's has come.
class SummingHandler {
 public:
  void operator()(const ps::KVMeta& meta, const ps::KVPairs<float>& request,
                  ps::KVServer<float>* server) {
    Round& round = rounds_[{request.keys.front(), request.keys.size()}];
    if (round.waiting.empty()) {
      // Every worker has had the last round's sum before it gets past the driver's barrier.
      round.sum.keys = request.keys;
      round.sum.vals.resize(request.vals.size());
      std::ranges::copy(request.vals, round.sum.vals.begin());
    } else {
      std::ranges::transform(request.vals, round.sum.vals, round.sum.vals.begin(), std::plus());
    }
    round.waiting.push_back(meta);
    if (std::ssize(round.waiting) < ps::NumWorkers()) return;
    for (const ps::KVMeta& waiting : round.waiting) server->Response(waiting, round.sum);
    round.waiting.clear();
  }

 private:
  struct Round {
    ps::KVPairs<float> sum;
    std::vector<ps::KVMeta> waiting;
  };

  // By the first key, and the number of keys.
  std::map<std::pair<ps::Key, std::size_t>, Round> rounds_;
};

class PsInterface final : public Interface {
 public:
  PsInterface() {
    rank = ps::MyRank();
    ranks = ps::NumWorkers();
  }
  PsInterface(const PsInterface&) = delete;
  PsInterface& operator=(const PsInterface&) = delete;
  ~PsInterface() override { ps::Finalize(0); }

  Calls Bind(const Batch& batch) override {
    Calls calls = {{"barrier", [] { ps::Postoffice::Get()->Barrier(0, ps::kWorkerGroup); }}};
    if (batch.codec != std::string("none")) return calls;

    // ps-lite leaves it to the program to spread a large array over the servers.
    const std::int64_t pieces =
        batch.size > kMostFloatsInAKey ? batch.floats() / kMostFloatsInAKey : batch.count;
    keys_.resize(pieces);
    for (std::int64_t i = 0; i < pieces; ++i) keys_[i] = ps::kMaxKey / pieces * i;
    values_ = ps::SArray<float>(batch.values, batch.floats());
    outs_ = ps::SArray<float>(batch.outs, batch.floats());
    calls["pushpull"] = [this] { worker_.Wait(worker_.ZPushPull(keys_, values_, &outs_)); };
    calls["pushpull_each"] = [this] { PushPullEach(); };
    return calls;
  }

 private:
  static constexpr std::int64_t kMostFloatsInAKey = 1 << 20;

  void PushPullEach() {
    const std::size_t size = values_.size() / keys_.size();
    std::vector<ps::SArray<float>> outs(keys_.size());
    std::vector<int> requests(keys_.size());
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      outs[i] = outs_.segment(i * size, (i + 1) * size);
      requests[i] = worker_.ZPushPull(keys_.segment(i, i + 1),
                                      values_.segment(i * size, (i + 1) * size), &outs[i]);
    }
    for (const int request : requests) worker_.Wait(request);
  }

  ps::KVWorker<float> worker_{0, 0};
  ps::SArray<ps::Key> keys_;
  ps::SArray<float> values_;
  ps::SArray<float> outs_;
};

}  // namespace

std::unique_ptr<Interface> OpenInterface() {
  ps::Start(0);
  if (ps::IsWorker()) return std::make_unique<PsInterface>();
  std::unique_ptr<ps::KVServer<float>> server;
  if (ps::IsServer()) {
    server = std::make_unique<ps::KVServer<float>>(0);
    server->set_request_handle(SummingHandler());
  }
  ps::Finalize(0);
  std::_Exit(0);
}

}  // namespace kvbench
