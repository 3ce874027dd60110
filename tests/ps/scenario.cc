// A ps-lite program for every role. Its argument says what it does; this file has the ways to start
// and to end a job.

#include "scenario.h"

namespace {

void ServeUntilExit() {
  if (!ps::IsServer()) return;
  auto* server = new ps::KVServer<float>(0);
  server->set_request_handle(ps::KVServerDefaultHandle<float>());
  ps::RegisterExitCallback([server] {
    delete server;
    Say("exit callback");
  });
}

void Arrays() {
  ps::SArray<int> three(3, 7);
  const ps::SArray<int> shared = three;
  three[1] = 8;
  CHECK(Holds(shared, {7, 8, 7}));
  three.append(three);
  three.push_back(three[1]);
  three[0] = 1;
  CHECK(Holds(three, {1, 8, 7, 7, 8, 7, 8}) && Holds(shared, {7, 8, 7}));
  three.segment(2, 4).CopyFrom(shared.data() + 1, 2);
  three.pop_back();
  CHECK(Holds(three, {1, 8, 8, 7, 8, 7}));
  three.resize(1);
  three.resize(3);
  CHECK(Holds(three, {1, 0, 0}));

  const auto owner = std::make_shared<std::vector<int>>(2, 5);
  const ps::SArray<int> copied(*owner);
  const ps::SArray<int> adopted(owner);
  const ps::SArray<int> borrowed(owner->data(), 2);
  owner->back() = 6;
  CHECK(copied.back() == 5 && adopted.back() == 6 && borrowed.back() == 6);

  bool deleted = false;
  ps::SArray<int> whole;
  whole.reset(owner->data(), 2, [&](int*) { deleted = true; });
  ps::SArray<char> bytes(whole.segment(1, 2));
  whole.clear();
  CHECK(!deleted && bytes.size() == 4 && bytes.front() == 6);
  CHECK(Throws("cannot be read as elements of 8", [&] { ps::SArray<double> wide(bytes); }));
  CHECK(Throws("has no segment(2, 5)", [&] { bytes.segment(2, 5); }));
  bytes.clear();
  CHECK(deleted && Throws("empty", [&] { bytes.front(); }));

  const ps::SArray<ps::Key> keys = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21};
  const ps::Range found = ps::FindRange<ps::Key>(keys, 2, 7);
  CHECK(found.begin() == 1 && found.end() == 3 && found.size() == 2);
  std::ostringstream text;
  text << keys << shared;
  CHECK_EQ(text.str(), "[11]: 1 3 5 7 9 ... 13 15 17 19 21 [3]: 7 8 7 ");
}

void Macros() {
  int evaluated = 0;
  CHECK_EQ(++evaluated, 1) << ++evaluated;
  LOG_IF(INFO, false) << ++evaluated;
  PS_VLOG(2) << ++evaluated;
  CHECK(Throws("Check failed: (evaluated) > (1) why", [&] { CHECK_GT(evaluated, 1) << "why"; }));
  CHECK(Throws("no way", [] { LOG(FATAL) << "no way"; }));
  const std::unique_ptr<int> none;
  CHECK(Throws("none is null", [&] { CHECK_NOTNULL(none); }));
  CHECK_EQ(CHECK_NOTNULL(&evaluated), &evaluated);
  PS_VLOG(1) << "verbose " << 1;
  LL << "plain " << 2;
}

void WithoutAJob() {
  CHECK(Throws("DMLC_ROLE is not set", [] { ps::IsWorker(); }));
  ps::Environment::Init({{"DMLC_ROLE", "server"},
                         {"DMLC_NUM_WORKER", "2"},
                         {"DMLC_NUM_SERVER", "3"},
                         {"DMLC_PS_ROOT_URI", "127.0.0.1"},
                         {"DMLC_PS_ROOT_PORT", "1"},
                         {"PS_VERBOSE", "1"},
                         {"BATCH", "64"}});
  CHECK(ps::IsServer() && ps::NumWorkers() == 2 && ps::NumServers() == 3);
  CHECK(ps::GetEnv("BATCH", 1) == 64 && ps::GetEnv("UNSET", 1) == 1);
  CHECK(ps::Environment::Get()->find("PATH") && !ps::Environment::Get()->find("UNSET"));
  const ps::Postoffice& office = *ps::Postoffice::Get();
  CHECK(Holds(office.GetNodeIDs(kEveryone), {9, 11, 8, 10, 12, 1}));
  CHECK_EQ(office.GetServerKeyRanges()[1].begin(), 0x5555555555555555U);
  CHECK_EQ(office.GetServerKeyRanges()[1].end(), 0xaaaaaaaaaaaaaaaaU);
  ps::KVWorker<float> early(0, 0);
  CHECK(Throws("between ps::Start and", [&] { early.Push({1}, {1}); }));
  CHECK(Throws("no rank yet", [] { ps::MyRank(); }));
  Arrays();
  Macros();
}

// Each worker process plays two of the job's four workers.
void Customers() {
  ServeUntilExit();
  const auto play = [](int customer_id) {
    std::atomic<int> requests(0);
    ps::SimpleApp roll_call(1, ps::IsWorker() ? customer_id : 1);
    roll_call.set_request_handle([&](const ps::SimpleData& request, ps::SimpleApp* app) {
      ++requests;
      app->Response(request);
    });
    ps::Start(customer_id);
    if (ps::IsWorker()) {
      ps::KVWorker<float> kv(0, customer_id);
      const std::vector<ps::Key> keys = {KeyAt(0, 0), KeyAt(1, 0)};
      kv.Wait(kv.Push(keys, {1, 10.0F * static_cast<float>(customer_id)}));
      ps::Postoffice::Get()->Barrier(customer_id, ps::kWorkerGroup);
      std::vector<float> sums;
      kv.Wait(kv.Pull(keys, &sums));
      CHECK(Holds(sums, {4, 20}));
      if (customer_id == 0) roll_call.Wait(roll_call.Request(0, "", ps::kWorkerGroup));
      ps::Postoffice::Get()->Barrier(customer_id, ps::kWorkerGroup);
      CHECK_EQ(requests, 2);
      Say("rank " + std::to_string(ps::MyRank()) + ", customer " + std::to_string(customer_id));
    }
    ps::Finalize(customer_id);
  };
  std::thread second;
  if (ps::IsWorker()) second = std::thread(play, 1);
  play(0);
  if (second.joinable()) second.join();
}

// As MXNet ends: a command stops the servers, and there is no barrier. The scheduler leaves first.
void WithoutBarriers() {
  Gate stop;
  std::atomic<int> commands(0);
  ps::SimpleApp app(0, 0);
  app.set_request_handle([&](const ps::SimpleData& request, ps::SimpleApp* self) {
    if (++commands == ps::NumWorkers()) stop.Open();
    self->Response(request);
  });
  ps::StartAsync(0);
  if (ps::IsWorker()) {
    PassBarrier(ps::kWorkerGroup);
    app.Wait(app.Request(0, "stop", ps::kServerGroup));
  }
  if (ps::IsServer()) stop.Await();
  ps::Finalize(0, false);
}

// In the spelling from before customer ids. Nobody waits for the pushes, and Finalize delivers
// them.
void TwoJobs() {
  std::size_t received = 0;
  const auto server = Serve<char>(0, [&](const ps::KVMeta&, const ps::KVPairs<char>& request,
                                         ps::KVServer<char>*) { received += request.vals.size(); });
  const std::size_t size = 4 << 20;
  ps::KVWorker<char> other_app(1);
  for (std::size_t job = 1; job <= 2; ++job) {
    ps::Start();
    ps::Postoffice::Get()->Barrier(kEveryone);
    if (ps::IsWorker()) {
      ps::KVWorker<char>(0).ZPush({KeyAt(ps::MyRank(), 0)}, ps::SArray<char>(size));
    }
    ps::Finalize();
    CHECK_EQ(received, ps::IsServer() ? job * size : 0);
    CHECK(Throws("between ps::Start and", [&] { other_app.Request(0, "", ps::kScheduler); }));
  }
}

// Each node greets all, itself included.
void WithoutServers() {
  int greetings = 0;
  ps::SimpleApp app(0, 0);
  app.set_request_handle([&](const ps::SimpleData& request, ps::SimpleApp* self) {
    self->Response(request);
    ++greetings;
  });
  ps::Start(0);
  app.Wait(app.Request(0, "", kEveryone));
  ps::Finalize(0);
  CHECK_EQ(greetings, ps::NumWorkers() + 1);
}

void AllCalls() {
  ServeUntilExit();
  ps::Start(0, "scenario");
  for (const auto& scenario : Calls()) {
    scenario.second();
    Say(scenario.first + " passed");
  }
  ps::Finalize(0, true);
}

}  // namespace

int main(int argc, char** argv) {
  CHECK_EQ(argc, 2);
  const std::string name = argv[1];
  const Scenarios whole_programs = {{"without_a_job", WithoutAJob},        {"customers", Customers},
                                    {"without_barriers", WithoutBarriers}, {"two_jobs", TwoJobs},
                                    {"without_servers", WithoutServers},   {"calls", AllCalls}};
  Say("launched");
  for (const auto& program : whole_programs) {
    if (program.first != name) continue;
    program.second();
    Say("done");
    return 0;
  }
  Scenarios in_a_job = Faults();
  for (const auto& flood : Floods()) in_a_job.push_back(flood);
  for (const auto& scenario : in_a_job) {
    if (scenario.first != name) continue;
    ServeUntilExit();
    ps::Start(0);
    Say("started");
    scenario.second();
    ps::Finalize(0);
    Say("done");
    return 0;
  }
  LOG(FATAL) << "no scenario " << name;
}
