#include <stdexcept>

#include "interface.h"
#include "kvstore/c_api.h"

namespace kvbench {
namespace {

void Check(KVStoreStatus status) {
  if (status != KVSTORE_OK) throw std::runtime_error(kvstore_last_error());
}

class CInterface final : public Interface {
 public:
  CInterface() {
    Check(kvstore_create("dist_sync", nullptr, nullptr, 0, &kv_));
    Check(kvstore_rank(kv_, &rank));
    Check(kvstore_num_workers(kv_, &ranks));
  }
  CInterface(const CInterface&) = delete;
  CInterface& operator=(const CInterface&) = delete;
  ~CInterface() override {
    kvstore_reader_free(reader_);
    kvstore_free(kv_);
  }

  Calls Bind(const Batch& batch) override {
    const std::size_t n = batch.count;
    arrays_.clear();
    names_.resize(n);
    keys_.resize(n);
    values_.resize(n);
    outs_.resize(n);
    for (std::int64_t i = 0; i < batch.count; ++i) {
      names_[i] = batch.Key(i);
      keys_[i] = names_[i].c_str();
      values_[i] = Wrap(batch.values + i * batch.size, {batch.size});
      outs_[i] = Wrap(batch.outs + i * batch.size, {batch.size});
    }
    KVStoreArray* const ids = Wrap(batch.ids, {batch.count}, KVSTORE_INT64);
    KVStoreArray* const values = Wrap(batch.values, {batch.count, batch.size});
    KVStoreArray* const outs = Wrap(batch.outs, {batch.count, batch.size});
    const KVStoreTableOptions rows = {
        .struct_size = sizeof(rows), .dim = batch.size, .init = KVSTORE_ROWS_NORMAL, .scale = 1};
    Check(kvstore_set_compression(kv_, nullptr, batch.codec, nullptr, 0));
    return {
        {"init", [this, n] { Check(kvstore_init(kv_, keys_.data(), n, outs_.data(), 0)); }},
        {"pull",
         [this, n] { Finish(kvstore_pull(kv_, keys_.data(), n, outs_.data(), n, 0, nullptr)); }},
        {"pushpull", [this, n] { Finish(PushPull(0, n)); }},
        {"pushpull_each", [this] { PushPullEach(); }},
        {"table", [this, &batch, rows] { Check(kvstore_init_table(kv_, batch.name, &rows)); }},
        {"push_rows",
         [this, &batch, ids, values] {
           Finish(kvstore_push_rows(kv_, &batch.name, 1, &ids, &values, 0, nullptr));
         }},
        {"pull_rows",
         [this, &batch, ids, outs] {
           Finish(kvstore_pull_rows(kv_, &batch.name, 1, &ids, &outs, 0, nullptr));
         }},
        {"barrier", [this] { Check(kvstore_barrier(kv_)); }},
        {"broadcast", [this, outs] { Check(kvstore_broadcast(kv_, outs, 0)); }},
        {"allreduce", [this, outs] { Check(kvstore_allreduce(kv_, outs, KVSTORE_SUM)); }},
        {"connect", [this, &batch] { Connect(batch.job_file); }},
        {"read", [this] { Read(); }},
        {"save", [this, &batch] { Check(kvstore_save(kv_, batch.checkpoint, nullptr, 0)); }},
        {"load", [this, &batch] { Check(kvstore_load(kv_, batch.checkpoint, nullptr, nullptr)); }},
    };
  }

 private:
  // The array lives until the next Bind.
  KVStoreArray* Wrap(void* data, const std::vector<std::int64_t>& shape,
                     int dtype = KVSTORE_FLOAT32) {
    KVStoreArray* array = nullptr;
    Check(kvstore_array_wrap(data, dtype, shape.data(), shape.size(), &array));
    return arrays_.emplace_back(array, kvstore_array_free).get();
  }

  void Finish(KVStoreStatus started) {
    Check(started);
    Check(kvstore_wait_all(kv_));
  }

  KVStoreStatus PushPull(std::size_t first, std::size_t n) {
    return kvstore_pushpull(kv_, &keys_[first], n, &values_[first], n, &outs_[first], n, 0,
                            nullptr);
  }

  void PushPullEach() {
    for (std::size_t i = 0; i < keys_.size(); ++i) Check(PushPull(i, 1));
    Check(kvstore_wait_all(kv_));
  }

  void Connect(const char* job_file) {
    kvstore_reader_free(reader_);
    Check(kvstore_connect(job_file, nullptr, 0, &reader_));
  }

  void Read() {
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      Check(kvstore_reader_pull(reader_, keys_[i], outs_[i], nullptr));
    }
    for (KVStoreArray* out : outs_) Check(kvstore_array_read(out, nullptr));
  }

  KVStoreWorker* kv_ = nullptr;
  KVStoreReader* reader_ = nullptr;
  std::vector<std::shared_ptr<KVStoreArray>> arrays_;
  std::vector<std::string> names_;
  std::vector<const char*> keys_;
  std::vector<KVStoreArray*> values_;
  std::vector<KVStoreArray*> outs_;
};

}  // namespace

std::unique_ptr<Interface> OpenInterface() { return std::make_unique<CInterface>(); }

}  // namespace kvbench
