// What a job of two workers and two servers can do. App 0 has the default handle.

#include "scenario.h"

namespace {

void Identity() {
  const ps::Node& node = ps::Postoffice::Get()->van()->my_node();
  const int rank = ps::GetEnv(ps::IsWorker() ? "DMLC_WORKER_ID" : "DMLC_SERVER_ID", 0);
  CHECK_EQ(ps::MyRank(), rank);
  CHECK_EQ(std::getenv("DMLC_RANK"), std::to_string(rank));
  CHECK_EQ(node.id, ps::IsScheduler() ? 1 : (ps::IsServer() ? 8 : 9) + 2 * rank);
  CHECK_EQ(node.role == ps::Node::SERVER, ps::IsServer());
  CHECK(!ps::Postoffice::Get()->is_recovery() && ps::Postoffice::Get()->GetDeadNodes().empty());
  PassBarrier(kEveryone);
}

void Sums() {
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(0, 0);
    const std::vector<ps::Key> keys = {KeyAt(0, 0), KeyAt(1, 0) - 1, KeyAt(1, 0)};
    std::vector<int> finished;
    for (int step = 0; step < 100; ++step)
      CHECK_EQ(kv.Push(keys, {1, 2, 3}, {}, 0, [&, step] { finished.push_back(step); }), step);
    kv.Wait(99);
    kv.Wait(99);
    CHECK(finished.size() == 100 && std::is_sorted(finished.begin(), finished.end()));
    PassBarrier(ps::kWorkerGroup);

    std::vector<float> sums;
    const std::thread::id caller = std::this_thread::get_id();
    bool called = false;
    kv.Wait(kv.Pull(keys, &sums, nullptr, 0, [&] {
      called = Holds(sums, {200, 400, 600}) && std::this_thread::get_id() != caller;
    }));
    CHECK(called);

    const std::vector<ps::Key> own = {KeyAt(0, 1 + ps::MyRank()), KeyAt(1, 1 + ps::MyRank())};
    ps::SArray<float> in_place = {1, 2};
    for (int i = 0; i < 3; ++i)
      kv.Wait(kv.ZPushPull(ps::SArray<ps::Key>(own), in_place, &in_place));
    CHECK(Holds(in_place, {4, 8}));
    std::vector<float> outs;
    kv.Wait(kv.PushPull(own, {1, 1}, &outs));
    CHECK(Holds(outs, {5, 9}));

    called = false;
    kv.Wait(kv.Push({}, {}, {}, 0, [&] { called = true; }));
    CHECK(called);
  }
  PassBarrier(kEveryone);
}

// As MXNet uses it: bytes, keys that repeat or descend within a server, and lengths of 0. The
// servers keep each array that they are given, which is many times what a ring holds.
void Lens() {
  std::unordered_map<int, ps::KVPairs<char>> kept;
  const auto server = Serve<char>(
      1, [&](const ps::KVMeta& meta, const ps::KVPairs<char>& request, ps::KVServer<char>* self) {
        ps::KVPairs<char>& pairs = kept[meta.cmd * 100 + meta.sender];
        if (meta.push) pairs = request;
        self->Response(meta, meta.pull ? pairs : ps::KVPairs<char>());
      });
  if (ps::IsWorker()) {
    ps::KVWorker<char> kv(1, 0);
    const ps::SArray<ps::Key> keys = {KeyAt(0, 9), KeyAt(0, 2), KeyAt(1, 4), KeyAt(1, 4)};
    std::vector<int> sizes(10, 400000);
    sizes.insert(sizes.end(), {1, 20000, 5000001});
    for (int cmd = 0; cmd < static_cast<int>(sizes.size()); ++cmd) {
      const ps::SArray<int> lens = {0, sizes[cmd], 3, 0};
      ps::SArray<char> vals(sizes[cmd] + 3, static_cast<char>(cmd));
      for (std::size_t i = 0; i < vals.size(); i += 1 + i / 8) vals[i] = static_cast<char>(i);
      kv.ZPush(keys, vals, lens, cmd);
      ps::SArray<char> pulled;
      ps::SArray<int> pulled_lens;
      kv.Wait(kv.ZPull(keys, &pulled, &pulled_lens, cmd));
      CHECK(Holds(pulled_lens, {0, sizes[cmd], 3, 0}));
      CHECK(pulled.size() == vals.size() && std::equal(vals.begin(), vals.end(), pulled.begin()));
    }
    std::vector<char> outs;
    std::vector<int> lens = {2, 1};
    kv.Wait(kv.PushPull({KeyAt(0, 0), KeyAt(1, 0)}, {1, 2, 3}, &outs, &lens, 99));
    CHECK(Holds(outs, {1, 2, 3}) && Holds(lens, {2, 1}));
  }
  PassBarrier(kEveryone);
}

// Synchronous rounds: the last push answers them all, from another thread.
void DeferredResponses() {
  std::vector<ps::KVMeta> round;
  float sum = 0;
  const auto server =
      Serve<float>(2, [&](const ps::KVMeta& meta, const Floats& request, FloatServer* self) {
        CHECK(meta.push && meta.pull && meta.customer_id == 5 && ps::MyRank() == 1);
        sum += request.vals[0];
        round.push_back(meta);
        if (static_cast<int>(round.size()) < ps::NumWorkers()) return;
        Floats response;
        response.keys = request.keys;
        response.vals = {sum};
        std::thread([&] {
          for (const ps::KVMeta& each : round) self->Response(each, response);
        }).join();
        round.clear();
      });
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(2, 5);
    CHECK_EQ(kv.get_customer()->customer_id(), 5);
    std::vector<float> total(1);
    for (int step = 1; step <= 20; ++step) {
      kv.Wait(kv.PushPull({KeyAt(1, 0)}, {static_cast<float>(1 + ps::MyRank())}, &total));
      CHECK(Holds(total, {3 * step}));
    }
  }
  PassBarrier(kEveryone);
}

// The first push holds the handler up until the others have arrived.
void Priorities() {
  Gate all_sent;
  std::vector<int> order;
  const auto server =
      Serve<float>(3, [&](const ps::KVMeta& meta, const Floats&, FloatServer* self) {
        order.push_back(meta.cmd);
        self->Response(meta);
        all_sent.Await();
      });
  ps::SimpleApp signal(4);
  signal.set_request_handle([&](const ps::SimpleData& request, ps::SimpleApp* self) {
    all_sent.Open();
    self->Response(request);
  });
  PassBarrier(kEveryone);
  if (ps::IsWorker() && ps::MyRank() == 0) {
    ps::KVWorker<float> kv(3, 0);
    int last = kv.Push({0}, {0});
    kv.Wait(last);
    for (const int priority : {-1, 5, 0, 5, 9})
      last = kv.Push({0}, {0}, {}, last + 1, nullptr, priority);
    signal.Wait(signal.Request(0, "", ps::Postoffice::ServerRankToID(0)));
    for (int timestamp = 0; timestamp <= last; ++timestamp) kv.Wait(timestamp);
  }
  PassBarrier(kEveryone);
  if (ps::IsServer() && ps::MyRank() == 0) CHECK(Holds(order, {0, 5, 2, 4, 3, 1}));
}

void Slicer() {
  const auto server =
      Serve<float>(5, [](const ps::KVMeta& meta, const Floats& request, FloatServer* self) {
        Floats response;
        response.keys = request.keys;
        response.vals.resize(request.keys.size(), static_cast<float>(ps::MyRank()));
        self->Response(meta, response);
      });
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(5, 0);
    kv.set_slicer([](const Floats& whole, const std::vector<ps::Range>& ranges,
                     ps::KVWorker<float>::SlicedKVs* sliced) {
      sliced->assign(ranges.size(), {true, Floats()});
      (*sliced)[1].second.keys = whole.keys.segment(0, 1);
      (*sliced)[0].second.keys = whole.keys.segment(1, 3);
    });
    std::vector<float> owners;
    kv.Wait(kv.Pull({1, 2, 3}, &owners));
    CHECK(Holds(owners, {1, 0, 0}));
  }
  PassBarrier(kEveryone);
}

void SimpleApps() {
  const int self_id = ps::Postoffice::Get()->van()->my_node().id;
  const std::string body("a\0b", 3);
  std::vector<int> responders;
  // The others' requests are there before the scheduler's apps.
  if (ps::IsScheduler()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  ps::SimpleApp without_handle(7, 7);
  ps::SimpleApp app(6, 6);
  app.set_request_handle([&](const ps::SimpleData& request, ps::SimpleApp* self) {
    CHECK_EQ(request.head, request.sender);
    self->Response(request, request.body + std::to_string(self_id));
  });
  app.set_response_handle([&](const ps::SimpleData& response, ps::SimpleApp*) {
    CHECK_EQ(response.body, body + std::to_string(response.sender));
    responders.push_back(response.sender);
  });
  const int answered_by_default = without_handle.Request(0, "", ps::kServerGroup);
  for (const int group : {kEveryone, ps::kScheduler + ps::kWorkerGroup, 10}) {
    app.Wait(app.Request(self_id, body, group));
    const std::vector<int>& members = ps::Postoffice::Get()->GetNodeIDs(group);
    CHECK(responders.size() == members.size() &&
          std::is_permutation(members.begin(), members.end(), responders.begin()));
    responders.clear();
  }
  without_handle.Wait(answered_by_default);
  if (!ps::IsWorker()) PassBarrier(ps::kScheduler + ps::kServerGroup);
  PassBarrier(kEveryone);
}

// The response to an app that is gone must not finish its successor's request of that timestamp.
void SuccessiveApps() {
  std::vector<std::pair<ps::KVMeta, Floats>> held;
  const auto server =
      Serve<float>(8, [&](const ps::KVMeta& meta, Floats request, FloatServer* self) {
        request.vals = {meta.cmd};
        held.emplace_back(meta, request);
        if (held.size() < 2) return;
        for (const auto& each : held) self->Response(each.first, each.second);
      });
  if (ps::IsWorker()) {
    const std::vector<ps::Key> keys = {KeyAt(ps::MyRank(), 0)};
    std::vector<float> out;
    CHECK_EQ(ps::KVWorker<float>(8, 0).Pull(keys, &out, nullptr, 1), 0);
    ps::KVWorker<float> successor(8, 0);
    CHECK_EQ(successor.Pull(keys, &out, nullptr, 2), 0);
    successor.Wait(0);
    CHECK(Holds(out, {2}));

    Gate deleted;
    auto* own_undoing = new ps::KVWorker<float>(0, 1);
    own_undoing->Push({KeyAt(0, 9)}, {0}, {}, 0, [&] {
      delete own_undoing;
      deleted.Open();
    });
    deleted.Await();
  }
  PassBarrier(kEveryone);
}

// Each throws at once, sends nothing, and leaves the job usable.
// Two threads of worker 0 are in barriers of one group at once, and match worker 1's two calls.
void OverlappingBarriers() {
  if (ps::IsWorker()) {
    if (ps::MyRank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::thread first([] { PassBarrier(ps::kWorkerGroup); });
    if (ps::MyRank() == 1) first.join();
    PassBarrier(ps::kWorkerGroup);
    if (ps::MyRank() == 0) first.join();
  }
  PassBarrier(kEveryone);
}

void BadCalls() {
  if (ps::IsWorker()) {
    ps::KVWorker<float> kv(0, 0);
    const ps::Key low = KeyAt(0, 50);
    const ps::Key high = KeyAt(1, 50);
    CHECK(Throws("Sort the keys", [&] { kv.Push({low, high, low}, {1, 1, 1}); }));
    CHECK(Throws("no server owns", [&] { kv.Push({low, ps::kMaxKey}, {1, 1}); }));
    CHECK(Throws("shared equally", [&] { kv.Push({low, high}, {1, 1, 1}); }));
    CHECK(Throws("1 lens for 2 keys", [&] { kv.Push({low, high}, {1, 1}, {2}); }));
    CHECK(Throws("adds up to more", [&] { kv.Push({low, high}, {1, 1}, {1, 2}); }));
    CHECK(Throws("lens holds -1", [&] { kv.Push({low, high}, {1, 1}, {1, -1}); }));
    CHECK(Throws("output is null", [&] { kv.Pull({low}, nullptr); }));
    CHECK(Throws("no request with the timestamp 0", [&] { kv.Wait(0); }));
    CHECK(Throws("12 is no node", [&] { kv.Request(0, "", 12); }));
    CHECK(Throws("already has app 0, customer 0", [] { ps::SimpleApp twin(0, 0); }));
    CHECK(Throws("is not of the group", [] { PassBarrier(ps::kServerGroup); }));
    CHECK(Throws("one too many", [] { ps::Start(1); }));
    CHECK(Throws("is no node", [&] { kv.Response(ps::SimpleData()); }));

    std::vector<float> sums;
    bool refused = false;
    kv.Wait(kv.Pull({low, high}, &sums, nullptr, 0,
                    [&] { refused = Throws("cannot wait for its own app", [&] { kv.Wait(0); }); }));
    CHECK(refused && Holds(sums, {0, 0}));
  }
  PassBarrier(kEveryone);
}

}  // namespace

Scenarios Calls() {
  return {{"identity", Identity},
          {"sums", Sums},
          {"lens", Lens},
          {"deferred responses", DeferredResponses},
          {"priorities", Priorities},
          {"slicer", Slicer},
          {"simple apps", SimpleApps},
          {"successive apps", SuccessiveApps},
          {"overlapping barriers", OverlappingBarriers},
          {"bad calls", BadCalls}};
}
