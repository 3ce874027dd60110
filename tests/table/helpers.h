#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "base/status.h"
#include "table/partition.h"
#include "updater/catalog.h"

namespace kvstore {

using Ids = std::vector<std::int64_t>;

// Of one partition, unless the options say otherwise.
inline std::shared_ptr<const KeySpec> MakeTable(TableOptions options,
                                                const std::string& name = "emb") {
  if (options.partitions == 0) options.partitions = 1;
  return std::make_shared<const KeySpec>(ValueOrThrow(KeySpec::ForTable(name, options, 0)));
}

inline std::shared_ptr<const Rule> Bind(const std::string& name, const Options& options = {}) {
  return ValueOrThrow(UpdaterCatalog(Registry()).Bind(name, options));
}

// Up to `most` distinct ones, from [-range, range).
inline Ids RandomIds(std::mt19937& random, int most, int range) {
  std::set<std::int64_t> ids;
  for (auto left = random() % (most + 1); left > 0; --left) {
    ids.insert(static_cast<std::int64_t>(random()) % (2 * range) - range);
  }
  return {ids.begin(), ids.end()};
}

// {id, id + 0.25, id + 0.5, ...}
inline std::vector<float> GradientOf(std::int64_t id, std::int64_t dim) {
  std::vector<float> gradient(dim);
  for (std::int64_t i = 0; i < dim; ++i) gradient[i] = static_cast<float>(4 * id + i) / 4;
  return gradient;
}

// One round of those gradients, for a float32 table.
inline void Push(Partition& partition, const Rule& rule, const Ids& ids,
                 Partition::Changes* changes = nullptr, std::uint32_t occurrences = 1) {
  std::vector<std::vector<float>> gradients;
  std::vector<const std::byte*> rows;
  for (const std::int64_t id : ids) {
    gradients.push_back(GradientOf(id, partition.spec().row_width()));
    rows.push_back(reinterpret_cast<const std::byte*>(gradients.back().data()));
  }
  BufferPool pool;
  const std::vector all_occurrences(ids.size(), occurrences);
  ThrowIfError(partition.Update(rule, {ids, rows, all_occurrences}, pool, changes));
}

inline std::vector<float> Pull(const Partition& partition, const Ids& ids) {
  BufferPool pool;
  const Buffer rows = partition.Read(ids, pool);
  return {reinterpret_cast<const float*>(rows.data),
          reinterpret_cast<const float*>(rows.data + rows.size)};
}

// Equal for two partitions only if they are the same bit for bit, and both indexes are right.
inline std::string Dump(const Partition& partition) {
  std::string dump = partition.layout().rule;
  for (const std::int64_t width : partition.layout().state_widths) dump += std::to_string(width);
  dump.append(reinterpret_cast<const char*>(&partition.counters()), sizeof(Partition::Counters));
  for (const Partition::Kind kind : Partition::kKinds) {
    const RecordStore& store = partition.records(kind);
    dump += std::to_string(store.size());
    for (RecordStore::Number i = 0; i < store.size(); ++i) {
      dump.append(reinterpret_cast<const char*>(store.At(i)), store.stride());
      dump += std::to_string(store.Find(store.HeadAt(i).id));
    }
  }
  return dump;
}

}  // namespace kvstore
