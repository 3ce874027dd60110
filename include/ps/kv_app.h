#pragma once

#include <cstddef>
#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ps/base.h"
#include "ps/internal/kv_pairs.h"
#include "ps/simple_app.h"

namespace ps {

// Pushes to and pulls from the KVServers of its `app_id`. Each call contacts the servers that own
// one of its keys, and returns a timestamp for Wait. It first blocks while one of those servers has
// yet to handle KVSTORE_QUEUE_BYTES (16 MiB) of this app's requests.
//
// An empty output is resized, and any other must fit exactly. Outputs are written when every server
// has responded, so one may be the array that was pushed. Then the callback runs.
template <typename Val>
class KVWorker : public SimpleApp {
 public:
  using SimpleApp::obj_;
  using Callback = std::function<void()>;
  // For each server: whether to contact it, and with what.
  using SlicedKVs = std::vector<std::pair<bool, KVPairs<Val>>>;
  using Slicer = std::function<void(const KVPairs<Val>& whole, const std::vector<Range>& ranges,
                                    SlicedKVs* sliced)>;

  KVWorker(int app_id, int customer_id) : SimpleApp(app_id, customer_id) {}
  explicit KVWorker(int app_id) : SimpleApp(app_id) {}
  ~KVWorker() override { obj_->Close(); }

  // These three copy their inputs.
  int Push(const std::vector<Key>& keys, const std::vector<Val>& vals,
           const std::vector<int>& lens = {}, int cmd = 0, const Callback& callback = nullptr,
           int priority = 0) {
    return ZPush(SArray<Key>(keys), SArray<Val>(vals), SArray<int>(lens), cmd, callback, priority);
  }
  int Pull(const std::vector<Key>& keys, std::vector<Val>* vals, std::vector<int>* lens = nullptr,
           int cmd = 0, const Callback& callback = nullptr, int priority = 0) {
    return Fetch(Kind::kPull, Pairs(SArray<Key>(keys), {}, {}, priority), vals, lens, cmd,
                 callback);
  }
  // `lens` is both the input's and the output's.
  int PushPull(const std::vector<Key>& keys, const std::vector<Val>& vals, std::vector<Val>* outs,
               std::vector<int>* lens = nullptr, int cmd = 0, const Callback& callback = nullptr,
               int priority = 0) {
    const SArray<int> pushed_lens = lens != nullptr ? SArray<int>(*lens) : SArray<int>();
    return Fetch(Kind::kPushPull,
                 Pairs(SArray<Key>(keys), SArray<Val>(vals), pushed_lens, priority), outs, lens,
                 cmd, callback);
  }

  // These do not copy their inputs: leave the inputs unchanged until the call has finished.
  int ZPush(const SArray<Key>& keys, const SArray<Val>& vals, const SArray<int>& lens = {},
            int cmd = 0, const Callback& callback = nullptr, int priority = 0) {
    shim::Finisher finish;
    if (callback) finish = [callback](const std::vector<shim::Packet>&) { callback(); };
    return obj_->Send(Slice(Kind::kPush, Pairs(keys, vals, lens, priority), cmd), std::move(finish),
                      static_cast<bool>(callback));
  }
  int ZPull(const SArray<Key>& keys, SArray<Val>* vals, SArray<int>* lens = nullptr, int cmd = 0,
            const Callback& callback = nullptr, int priority = 0) {
    return Fetch(Kind::kPull, Pairs(keys, {}, {}, priority), vals, lens, cmd, callback);
  }
  int ZPushPull(const SArray<Key>& keys, const SArray<Val>& vals, SArray<Val>* outs,
                SArray<int>* lens = nullptr, int cmd = 0, const Callback& callback = nullptr,
                int priority = 0) {
    const SArray<int> pushed_lens = lens != nullptr ? *lens : SArray<int>();
    return Fetch(Kind::kPushPull, Pairs(keys, vals, pushed_lens, priority), outs, lens, cmd,
                 callback);
  }

  // A slice of a pull must be a run of the call's keys. Not thread-safe.
  void set_slicer(const Slicer& slicer) {
    if (!slicer) shim::Fail("a KVWorker's slicer is empty. Give it a function.");
    slicer_ = slicer;
  }

 private:
  using Kind = shim::Packet::Kind;

  static KVPairs<Val> Pairs(const SArray<Key>& keys, const SArray<Val>& vals,
                            const SArray<int>& lens, int priority) {
    KVPairs<Val> pairs;
    pairs.keys = keys;
    pairs.vals = vals;
    pairs.lens = lens;
    pairs.priority = priority;
    return pairs;
  }

  std::vector<shim::Packet> Slice(Kind kind, const KVPairs<Val>& whole, int cmd) const {
    const std::vector<Range>& ranges = Postoffice::Get()->GetServerKeyRanges();
    SlicedKVs sliced;
    slicer_(whole, ranges, &sliced);
    if (sliced.size() > ranges.size()) {
      shim::Fail("the slicer made ", sliced.size(), " slices for ", ranges.size(),
                 " servers. Make one for each range.");
    }
    std::vector<shim::Packet> requests;
    for (std::size_t rank = 0; rank < sliced.size(); ++rank) {
      if (!sliced[rank].first) continue;
      requests.push_back(shim::Pack(kind, cmd, sliced[rank].second));
      requests.back().peer = Postoffice::ServerRankToID(static_cast<int>(rank));
      requests.back().priority = whole.priority;
    }
    return requests;
  }

  template <typename Vals, typename Lens>
  int Fetch(Kind kind, const KVPairs<Val>& whole, Vals* vals, Lens* lens, int cmd,
            const Callback& callback) {
    if (vals == nullptr) shim::Fail("a pull's output is null. Give it an array.");
    const SArray<Key> keys = whole.keys;
    const auto finish = [keys, vals, lens, callback](const std::vector<shim::Packet>& parts) {
      shim::Gather<Val>(keys, parts, vals, lens);
      if (callback) callback();
    };
    return obj_->Send(Slice(kind, whole, cmd), finish, static_cast<bool>(callback));
  }

  Slicer slicer_ = &shim::SliceByRange<Val>;
};

// What a server knows of a request, and needs to respond to it.
struct KVMeta {
  int cmd;
  bool push;
  bool pull;
  // A node id.
  int sender;
  int timestamp;
  int customer_id;
};

// Runs a handler for each request of the KVWorkers of its `app_id`: higher priorities first, and
// otherwise in the order that they came. What the handler keeps is its own: nothing copies or saves
// it, so a server's death fails the job.
template <typename Val>
class KVServer : public SimpleApp {
 public:
  // The arrays of `request` may be kept.
  using ReqHandle =
      std::function<void(const KVMeta& meta, const KVPairs<Val>& request, KVServer* server)>;

  explicit KVServer(int app_id) : SimpleApp(app_id) {}
  ~KVServer() override { obj_->Close(); }

  // Requests wait until a handle is set.
  void set_request_handle(const ReqHandle& handle) {
    if (!handle) shim::Fail("a KVServer's handle is empty. Give it a function.");
    obj_->SetHandler(shim::Event::kKVRequest, [this, handle](const shim::Packet& request) {
      const KVMeta meta = {request.head, request.kind != Kind::kPull, request.kind != Kind::kPush,
                           request.peer, request.timestamp,           request.customer_id};
      handle(meta, shim::Unpack<Val>(request), this);
    });
  }

  // May be called after the handler has returned, and from any thread. For a pull, `pairs` repeats
  // the request's keys. Its arrays are not copied, so leave them unchanged.
  void Response(const KVMeta& request, const KVPairs<Val>& pairs = KVPairs<Val>()) {
    shim::Packet response =
        shim::Pack(request.pull ? Kind::kPull : Kind::kPush, request.cmd, pairs);
    response.peer = request.sender;
    response.timestamp = request.timestamp;
    response.customer_id = request.customer_id;
    obj_->Respond(response);
  }

 private:
  using Kind = shim::Packet::Kind;
};

// Keeps one number for each key, which starts at 0, and adds pushes to it.
template <typename Val>
struct KVServerDefaultHandle {
  void operator()(const KVMeta& meta, const KVPairs<Val>& request, KVServer<Val>* server) {
    if (meta.push && request.vals.size() != request.keys.size()) {
      shim::Fail("KVServerDefaultHandle got ", request.vals.size(), " values for ",
                 request.keys.size(), " keys. Push one for each key, or write a handler.");
    }
    KVPairs<Val> response;
    if (meta.pull) {
      response.keys = request.keys;
      response.vals.resize(request.keys.size());
    }
    for (std::size_t i = 0; i < request.keys.size(); ++i) {
      Val& sum = store[request.keys[i]];
      if (meta.push) sum += request.vals[i];
      if (meta.pull) response.vals[i] = sum;
    }
    server->Response(meta, response);
  }

  std::unordered_map<Key, Val> store;
};

}  // namespace ps
