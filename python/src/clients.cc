// The bindings of the store and the reader. The package has checked and converted their arguments.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/unique_ptr.h>

#include "arrays.h"
#include "bindings.h"
#include "keys.h"
#include "kvstore/kvstore.h"
#include "kvstore/reader.h"
#include "options.h"
#include "transfer.h"

namespace kvstore::python {
namespace {

using NDArrays = std::vector<NDArray>;
using Started = std::unique_ptr<Transfer>;

// Picks the overload of a transfer: for a list of keys, for one key with one array in each list, or
// for one key with an array for each GPU.
template <typename Start, typename... Lists>
Future Dispatch(const Keys& keys, const Start& start, const Lists&... lists) {
  if (!keys.is_bare()) return start(keys.all(), lists...);
  const Key& key = keys.all().front();
  return ((lists.size() == 1) && ...) ? start(key, lists.front()...) : start(key, lists...);
}

// Calls `set` with each key, or once with no argument if no keys were given.
template <typename Set>
void ForKeysOrAll(const std::optional<Keys>& keys, const Set& set) {
  if (!keys) return set();
  for (const Key& key : keys->all()) set(key);
}

// With `wait`, it also waits for the transfer, which saves taking the GIL between two calls.
template <typename Client, typename Start, typename... Lists>
Started StartTransfer(Client& client, bool wait, const Start& start, const Lists&... used) {
  return std::make_unique<Transfer>(client.Call([&](auto& target) {
    Transfer::State state = {.future = start(target)};
    (state.Uses(used), ...);
    if (wait) state.Wait();
    return state;
  }));
}

// The package closes a store before it destroys it, so the destructor, which holds the GIL, never
// waits for a thread that needs the GIL.
class Store {
 public:
  // Keeps a reference to `registry`.
  Store(const std::string& type, const Registry& registry, const OptionDict& config,
        const Cancellation& cancel)
      : registry_(registry),
        store_(WithoutGil([&] { return KVStore::Create(type, registry, ToOptions(config)); },
                          &cancel)) {}

  template <typename Work>
  auto Call(const Work& work) {
    KVStore& store = *store_.get();
    if (InUpdaterOf(registry_)) {
      throw Error(ErrorCode::kFailedPrecondition,
                  "an updater cannot use its own store, which is waiting for it. Keep what it "
                  "needs in its state or its hyperparameters.");
    }
    return WithoutGil([&] { return work(store); });
  }

  const KVStore& get() { return *store_.get(); }

 private:
  const Registry& registry_;
  ProcessLocal<std::unique_ptr<KVStore>> store_;
};

// The room that an array takes in the allocation that a list's small arrays share, or else 0.
std::size_t SharedBytes(const NDArray& array) {
  constexpr std::size_t kSmallBytes = 16 << 10;
  constexpr std::size_t kCacheLine = 64;
  if (array.device().is_gpu() || array.nbytes() > kSmallBytes) return 0;
  return (array.nbytes() + kCacheLine - 1) / kCacheLine * kCacheLine;
}

NDArrays CopyForPush(KVStore& store, const Arrays& arrays) {
  std::size_t shared_bytes = 0;
  for (const NDArray& array : arrays.all()) shared_bytes += SharedBytes(array);
  std::shared_ptr<NDArray> shared;
  std::byte* next = nullptr;
  if (arrays.all().size() > 1 && shared_bytes > 0) {
    const auto words = static_cast<std::int64_t>(shared_bytes / sizeof(std::int64_t));
    shared = std::make_shared<NDArray>(store.Allocate({words}, DType::kInt64));
    next = std::as_writable_bytes(shared->Write<std::int64_t>()).data();
  }

  NDArrays copies;
  copies.reserve(arrays.all().size());
  for (const NDArray& array : arrays.all()) {
    if (array.device().is_gpu()) {
      copies.push_back(array.Copy());
    } else if (const std::size_t bytes = SharedBytes(array); shared && bytes > 0) {
      copies.push_back(NDArray::Wrap(next, array.shape(), array.dtype(), shared));
      copies.back().CopyFrom(array);
      next += bytes;
    } else {
      copies.emplace_back(store.Allocate(array.shape(), array.dtype())).CopyFrom(array);
    }
  }
  arrays.HandBack();
  return copies;
}

// Unless `in_place`, the user may change the inputs as soon as this returns.
template <typename Start, typename... Lists>
Started StartPush(Store& self, bool in_place, const Start& start, const Lists&... inputs) {
  return std::make_unique<Transfer>(self.Call([&](KVStore& store) {
    if (!in_place && store.type().starts_with("dist")) {
      return Transfer::State{.future = start(store, CopyForPush(store, inputs)...)};
    }
    Transfer::State state = {.future = start(store, inputs.all()...)};
    (state.Uses(inputs), ...);
    // A store without servers has usually finished by now, so waiting costs less than a copy.
    if (!in_place && state.WouldBlock()) state.Wait();
    return state;
  }));
}

// Threads that are in a call share the reader, and the last of them disconnects it.
class SharedReader {
 public:
  SharedReader(const nb::bytes& job_file, const OptionDict& config)
      : reader_(WithoutGil([path = ToString(job_file), &config] {
          return Connect(path, {}, ToOptions(config));
        })) {}

  template <typename Work>
  auto Call(const Work& work) {
    std::shared_ptr<Reader> shared = reader_.get();
    try {
      if (shared) return WithoutGil([&] { return work(*std::exchange(shared, {})); }, &closed_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInterrupted) throw;
    }
    throw Error(ErrorCode::kFailedPrecondition, "the reader is closed. Connect again.");
  }

  void Close() {
    std::shared_ptr<Reader> shared = std::move(reader_.get());
    closed_ = true;
    WithoutGil([&] { shared.reset(); });
  }

 private:
  ProcessLocal<std::shared_ptr<Reader>> reader_;
  Cancellation closed_ = false;
};

// Makes a blocking call that writes `array`, and then hands the array back to the user's stream.
template <typename Client, typename Work>
void CallInto(Client& client, const Arrays& array, const Work& work) {
  client.Call([&](auto& target) {
    work(target, array.only());
    array.HandBack();
  });
}

void BindSetUp(nb::class_<Store>& type) {
  type.def(nb::init<const std::string&, const Registry&, const OptionDict&, const Cancellation&>(),
           nb::keep_alive<1, 3>());
  type.def("identity", [](Store& self) {
    const KVStore& kv = self.get();
    return nb::make_tuple(kv.type(), kv.rank(), kv.num_workers(), kv.restarted());
  });
  type.def("num_servers",
           [](Store& self) { return self.Call([](KVStore& kv) { return kv.num_servers(); }); });
  type.def("set_optimizer", [](Store& self, const std::optional<Keys>& keys,
                               const std::string& name, const OptionDict& options) {
    self.Call([&](KVStore& kv) {
      ForKeysOrAll(keys,
                   [&](const auto&... key) { kv.SetOptimizer(key..., name, ToOptions(options)); });
    });
  });
  type.def("set_learning_rate", [](Store& self, const std::optional<Keys>& keys, double lr) {
    self.Call([&](KVStore& kv) {
      ForKeysOrAll(keys, [&](const auto&... key) { kv.SetLearningRate(key..., lr); });
    });
  });
  type.def("set_compression", [](Store& self, const std::optional<Keys>& keys,
                                 const std::string& codec, const OptionDict& options) {
    self.Call([&](KVStore& kv) {
      ForKeysOrAll(
          keys, [&](const auto&... key) { kv.SetCompression(key..., codec, ToOptions(options)); });
    });
  });
  type.def("init", [](Store& self, const Keys& keys, const Arrays& values, bool unsplit) {
    self.Call([&](KVStore& kv) {
      kv.Init(keys.all(), values.all(), {.unsplit = unsplit});
      values.HandBack();
    });
  });
  type.def("init_table", [](Store& self, const std::string& key, const TableOptions& options) {
    self.Call([&](KVStore& kv) { kv.InitTable(key, options); });
  });
  type.def("allocate", [](Store& self, const Shape& shape, const std::string& dtype) {
    return ToNumPy(self.Call([&](KVStore& kv) { return kv.Allocate(shape, DTypeNamed(dtype)); }));
  });
  type.def("close", [](Store& self) { self.Call([](KVStore& kv) { kv.Close(); }); });
  type.def("abort", [](Store& self, const nb::bytes& reason) {
    self.Call([text = ToString(reason)](KVStore& kv) { kv.Abort(text); });
  });
}

Started Push(Store& self, const Keys& keys, const Arrays& sources, int priority, bool in_place) {
  const auto start = [&](KVStore& kv, const NDArrays& inputs) {
    return Dispatch(keys, [&](const auto&... all) { return kv.Push(all..., priority); }, inputs);
  };
  return StartPush(self, in_place, start, sources);
}

Started Pull(Store& self, const Keys& keys, const Arrays& targets, int priority, bool wait) {
  const auto start = [&](KVStore& kv) {
    const auto pull = [&](const auto&... all) { return kv.Pull(all..., priority); };
    return Dispatch(keys, pull, targets.all());
  };
  return StartTransfer(self, wait, start, targets);
}

Started PushPull(Store& self, const Keys& keys, const Arrays& sources, const Arrays& targets,
                 int priority, bool wait) {
  const auto start = [&](KVStore& kv) {
    const auto push_pull = [&](const auto&... all) { return kv.PushPull(all..., priority); };
    return Dispatch(keys, push_pull, sources.all(), targets.all());
  };
  return StartTransfer(self, wait, start, sources, targets);
}

Started PushRows(Store& self, const Keys& keys, const Arrays& ids, const Arrays& sources,
                 int priority, bool in_place) {
  const auto start = [&](KVStore& kv, const NDArrays& rows, const NDArrays& inputs) {
    return kv.PushRows(keys.all(), rows, inputs, priority);
  };
  return StartPush(self, in_place, start, ids, sources);
}

Started PullRows(Store& self, const Keys& keys, const Arrays& ids, const Arrays& targets,
                 int priority, bool wait) {
  const auto start = [&](KVStore& kv) {
    return kv.PullRows(keys.all(), ids.all(), targets.all(), priority);
  };
  return StartTransfer(self, wait, start, ids, targets);
}

Started Skip(Store& self, const Keys& keys) {
  return StartTransfer(self, /*wait=*/false, [&](KVStore& kv) { return kv.Skip(keys.all()); });
}

void BindTransfers(nb::class_<Store>& type) {
  type.def("push", &Push)
      .def("pull", &Pull)
      .def("pushpull", &PushPull)
      .def("push_rows", &PushRows)
      .def("pull_rows", &PullRows)
      .def("skip", &Skip);
  type.def("count_rows", [](Store& self, const std::string& key) {
    return self.Call([&](KVStore& kv) { return kv.CountRows(key); });
  });
  type.def("wait_all", [](Store& self) { self.Call([](KVStore& kv) { kv.WaitAll(); }); });
}

void BindCollectives(nb::class_<Store>& type) {
  type.def("join", [](Store& self) { self.Call([](KVStore& kv) { kv.Join(); }); });
  type.def("barrier", [](Store& self) { self.Call([](KVStore& kv) { kv.Barrier(); }); });
  type.def("broadcast", [](Store& self, const Arrays& array, int root) {
    CallInto(self, array, [&](KVStore& kv, const NDArray& out) { kv.Broadcast(out, root); });
  });
  type.def("allreduce", [](Store& self, const Arrays& array, ReduceOp op) {
    CallInto(self, array, [&](KVStore& kv, const NDArray& out) { kv.Allreduce(out, op); });
  });
  type.def("allgather",
           [](Store& self, const Arrays& part, const Arrays& out, const Shape& lengths) {
             CallInto(self, out, [&](KVStore& kv, const NDArray& target) {
               kv.Allgather(part.only(), target, lengths);
               part.HandBack();
             });
           });
  type.def("reduce_scatter", [](Store& self, const Arrays& whole, const Arrays& out, ReduceOp op,
                                const Shape& lengths) {
    CallInto(self, out, [&](KVStore& kv, const NDArray& target) {
      kv.ReduceScatter(whole.only(), target, op, lengths);
      whole.HandBack();
    });
  });
  type.def("save",
           [](Store& self, const nb::bytes& path, const nb::bytes& blob, int keep, bool allow_nan) {
             self.Call([&, to = ToString(path), data = ToString(blob)](KVStore& kv) {
               kv.Save(to, data, {.keep = keep, .allow_nan = allow_nan});
             });
           });
  type.def("save_every",
           [](Store& self, std::int64_t period, std::int64_t step, const nb::bytes& path,
              const nb::bytes& blob, int keep, bool allow_nan) {
             return self.Call([&, to = ToString(path), data = ToString(blob)](KVStore& kv) {
               return kv.SaveEvery(period, step, to, data, {.keep = keep, .allow_nan = allow_nan});
             });
           });
  type.def("load", [](Store& self, const nb::bytes& path, bool allow_unrelated) {
    const LoadResult loaded = self.Call([&, from = ToString(path)](KVStore& kv) {
      return kv.Load(from, {.allow_unrelated = allow_unrelated});
    });
    // Another language's key need not be UTF-8.
    const auto as_bytes = [](const std::vector<std::string>& names) {
      nb::list list;
      for (const std::string& name : names) list.append(nb::bytes(name.data(), name.size()));
      return list;
    };
    return nb::make_tuple(nb::bytes(loaded.blob.data(), loaded.blob.size()),
                          as_bytes(loaded.missing_keys), as_bytes(loaded.unexpected_keys));
  });
  type.def("resume", [](Store& self, const Keys& keys) {
    const ResumePoint point = self.Call([&](KVStore& kv) { return kv.Resume(keys.all()); });
    return nb::make_tuple(point.steps, point.collective_calls);
  });
}

void BindChoices(nb::module_& module) {
  nb::enum_<ReduceOp>(module, "ReduceOp")
      .value("sum", ReduceOp::kSum)
      .value("min", ReduceOp::kMin)
      .value("max", ReduceOp::kMax)
      .value("mean", ReduceOp::kMean);
  nb::enum_<RowInit>(module, "RowInit")
      .value("zeros", RowInit::kZeros)
      .value("uniform", RowInit::kUniform)
      .value("normal", RowInit::kNormal);
  nb::enum_<WhenFull>(module, "WhenFull")
      .value("refuse", WhenFull::kRefuse)
      .value("evict", WhenFull::kEvict);
  nb::class_<TableOptions>(module, "TableOptions")
      .def(nb::init<>())
      .def_rw("dim", &TableOptions::dim)
      .def_prop_rw(
          "dtype", [](const TableOptions& self) { return ToStr(NameOf(self.dtype)); },
          [](TableOptions& self, const std::string& name) { self.dtype = DTypeNamed(name); })
      .def_rw("init", &TableOptions::init)
      .def_rw("scale", &TableOptions::scale)
      .def_rw("seed", &TableOptions::seed)
      .def_rw("admit_after", &TableOptions::admit_after)
      .def_rw("max_age", &TableOptions::max_age)
      .def_rw("max_bytes", &TableOptions::max_bytes)
      .def_rw("when_full", &TableOptions::when_full)
      .def_rw("partitions", &TableOptions::partitions);
}

Started Read(SharedReader& self, const std::string& key, const Arrays& out, bool wait) {
  const auto start = [&](Reader& reader) { return reader.Pull(key, out.only()); };
  return StartTransfer(self, wait, start, out);
}

Started ReadRows(SharedReader& self, const std::string& key, const Arrays& ids, const Arrays& out,
                 bool wait) {
  const auto start = [&](Reader& reader) { return reader.PullRows(key, ids.only(), out.only()); };
  return StartTransfer(self, wait, start, ids, out);
}

void BindReader(nb::module_& module) {
  nb::class_<SharedReader> type(module, "Reader");
  type.def(nb::init<const nb::bytes&, const OptionDict&>())
      .def("pull", &Read)
      .def("pull_rows", &ReadRows)
      .def("close", &SharedReader::Close);
  type.def("keys", [](SharedReader& self) {
    nb::list keys;
    for (const KeyInfo& key : self.Call([](Reader& reader) { return reader.Keys(); })) {
      keys.append(nb::make_tuple(ToStr(key.name), ToStr(NameOf(key.dtype)), ToTuple(key.shape),
                                 key.whole, key.table));
    }
    return keys;
  });
  type.def("pull_whole", [](SharedReader& self, const std::string& key, const Arrays& array) {
    std::int64_t version = 0;
    CallInto(self, array,
             [&](Reader& reader, const NDArray& out) { version = reader.PullWhole(key, out); });
    return version;
  });
  type.def("pull_newer", [](SharedReader& self, const std::string& key, const Arrays& array,
                            std::int64_t known, double seconds) {
    std::optional<std::int64_t> version;
    CallInto(self, array, [&](Reader& reader, const NDArray& out) {
      version = reader.PullNewer(key, out, known, std::chrono::duration<double>(seconds));
    });
    return version;
  });
}

}  // namespace

void BindClients(nb::module_& module) {
  BindChoices(module);
  nb::class_<Cancellation>(module, "Cancellation")
      .def(nb::init<>())
      .def("set", [](Cancellation& self) { self = true; });
  nb::class_<Store> store(module, "Store");
  BindSetUp(store);
  BindTransfers(store);
  BindCollectives(store);
  BindReader(module);
}

}  // namespace kvstore::python
