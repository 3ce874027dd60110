#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "base/memory.h"
#include "updater/rule.h"

// Runs a dense rule on scattered rows. Parameter::UpdateRows and a partition's update create a
// RowTile for one round, on the thread that updates the block.
namespace kvstore {

// Distinct rows, each with its summed gradient in the compute type.
struct RowGradients {
  std::span<const std::int64_t> ids;
  std::span<const std::byte* const> rows;
  // For each id, how many of the round's pushes named it.
  std::span<const std::uint32_t> occurrences;
  int contributors = 1;
};

// Where the weights, or one slot of the state, lie in storage. An unused slot has no bytes.
struct RowArray {
  std::byte* first = nullptr;
  std::size_t stride = 0;
  std::size_t bytes = 0;
};

// Gathers a batch of rows side by side, where the rule's loops vectorise, and scatters them back.
class RowTile {
 public:
  // The weights, and then each slot of the state.
  using Arrays = absl::InlinedVector<RowArray, 4>;

  struct Step {
    const Rule& rule;
    const BlockInfo& block;
    DType dtype;
    std::int64_t width;
    std::int64_t step;
    int contributors;
    bool has_new_state;
  };

  RowTile(const Step& step, BufferPool& pool);

  bool full() const { return ids_.size() == capacity_; }
  // `place` is the row's number in storage.
  void Add(std::int64_t id, std::size_t place, const std::byte* gradient) {
    ids_.push_back(id);
    rows_.push_back({place, gradient});
  }
  // Updates the rows that have been added, and forgets them.
  absl::Status Apply(const Arrays& arrays);

 private:
  struct Row {
    std::size_t place;
    const std::byte* gradient;
  };

  const Step step_;
  BufferPool& pool_;
  const std::size_t row_bytes_;
  const std::size_t capacity_;
  std::vector<std::int64_t> ids_;
  std::vector<Row> rows_;
  Buffer scratch_;
};

}  // namespace kvstore
