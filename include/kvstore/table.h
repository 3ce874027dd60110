#pragma once

#include <cstdint>

#include "kvstore/dtype.h"

namespace kvstore {

// How a row's first value is drawn: uniformly from [-scale, scale], or with `scale` as its standard
// deviation.
enum class RowInit { kZeros, kUniform, kNormal };

enum class WhenFull {
  // A push updates the rows that exist, makes no more, and fails with kResourceExhausted.
  kRefuse,
  // The rows that have gone longest without a push make room.
  kEvict,
};

// A table has a row for any 64-bit id. Only pushes make rows: until then, and after its eviction, a
// row reads as its first value, which depends on nothing but these options and the id.
struct TableOptions {
  // The elements in a row.
  std::int64_t dim = 0;
  // The rows' element type, which cannot be a half type.
  DType dtype = DType::kFloat32;
  RowInit init = RowInit::kZeros;
  double scale = 0.01;
  std::uint64_t seed = 0;

  // A row is created once this many pushes have named its id. Earlier gradients are dropped.
  int admit_after = 1;
  // Unless 0, a row is evicted when this many consecutive updates of the table have not named it.
  std::int64_t max_age = 0;
  // Unless 0, limits the memory of one copy of the table, over all servers.
  std::uint64_t max_bytes = 0;
  WhenFull when_full = WhenFull::kRefuse;

  // How many pieces the table is split into. By default 8 for each server, and at least 16.
  int partitions = 0;

  bool operator==(const TableOptions&) const = default;
};

}  // namespace kvstore
