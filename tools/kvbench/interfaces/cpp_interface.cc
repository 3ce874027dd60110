#include "interface.h"
#include "kvstore/kvstore.h"
#include "kvstore/reader.h"

namespace kvbench {
namespace {

using kvstore::DType;
using kvstore::NDArray;

class CppInterface final : public Interface {
 public:
  CppInterface() {
    rank = store_->rank();
    ranks = store_->num_workers();
  }

  Calls Bind(const Batch& batch) override {
    keys_.clear();
    values_.clear();
    outs_.clear();
    for (std::int64_t i = 0; i < batch.count; ++i) {
      keys_.emplace_back(batch.Key(i));
      values_.push_back(
          NDArray::Wrap(batch.values + i * batch.size, {batch.size}, DType::kFloat32));
      outs_.push_back(NDArray::Wrap(batch.outs + i * batch.size, {batch.size}, DType::kFloat32));
    }
    const NDArray ids = NDArray::Wrap(batch.ids, {batch.count}, DType::kInt64);
    const NDArray values = NDArray::Wrap(batch.values, {batch.count, batch.size}, DType::kFloat32);
    const NDArray outs = NDArray::Wrap(batch.outs, values.shape(), DType::kFloat32);
    const kvstore::Key table = batch.name;
    const kvstore::TableOptions rows = {
        .dim = batch.size, .init = kvstore::RowInit::kNormal, .scale = 1};
    store_->SetCompression(batch.codec);
    return {
        {"init", [this] { store_->Init(keys_, outs_); }},
        {"pull", [this] { store_->Pull(keys_, outs_).Wait(); }},
        {"pushpull", [this] { store_->PushPull(keys_, values_, outs_).Wait(); }},
        {"pushpull_each", [this] { PushPullEach(); }},
        {"table", [this, table, rows] { store_->InitTable(table, rows); }},
        {"push_rows", [this, table, ids, values] { store_->PushRows(table, ids, values).Wait(); }},
        {"pull_rows", [this, table, ids, outs] { store_->PullRows(table, ids, outs).Wait(); }},
        {"barrier", [this] { store_->Barrier(); }},
        {"broadcast", [this, outs] { store_->Broadcast(outs); }},
        {"allreduce", [this, outs] { store_->Allreduce(outs); }},
        {"connect", [this, &batch] { reader_ = kvstore::Connect(batch.job_file); }},
        {"read", [this] { Read(); }},
        {"save", [this, &batch] { store_->Save(batch.checkpoint); }},
        {"load", [this, &batch] { store_->Load(batch.checkpoint); }},
    };
  }

 private:
  void PushPullEach() {
    for (std::size_t i = 0; i < keys_.size(); ++i) store_->PushPull(keys_[i], values_[i], outs_[i]);
    store_->WaitAll();
  }

  void Read() {
    for (std::size_t i = 0; i < keys_.size(); ++i) reader_->Pull(keys_[i], outs_[i]);
    for (const NDArray& out : outs_) out.Wait();
  }

  const std::unique_ptr<kvstore::KVStore> store_ = kvstore::KVStore::Create("dist_sync");
  std::unique_ptr<kvstore::Reader> reader_;
  std::vector<kvstore::Key> keys_;
  std::vector<NDArray> values_;
  std::vector<NDArray> outs_;
};

}  // namespace

std::unique_ptr<Interface> OpenInterface() { return std::make_unique<CppInterface>(); }

}  // namespace kvbench
