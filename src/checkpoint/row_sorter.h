#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <queue>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/file.h"

namespace kvstore::checkpoint {

// An external merge sort of rows by id, for tables that are larger than memory. TableExporter uses
// it, on one thread. Throws Error.
class RowSorter {
 public:
  // Uses about `memory_bytes`. The merge needs at least 16 KiB, or one row, for each run.
  RowSorter(const std::string& scratch_directory, std::size_t value_bytes,
            std::size_t memory_bytes);

  void Add(std::int64_t id, const std::byte* value);
  // Call this between the last Add and the first Take.
  void Finish();
  // Copies out the remaining row with the lowest id, and returns that id. One must remain.
  std::int64_t Take(std::byte* value);

 private:
  // An id, and the number of a pending row or of a run.
  using Entry = std::pair<std::int64_t, std::size_t>;

  // A sorted run of rows in the scratch file, each an id and a value.
  struct Run {
    // What is still to be read from the file.
    std::uint64_t offset;
    std::uint64_t end;
    std::vector<std::byte> buffer;
    std::size_t taken = 0;
  };

  std::size_t Stride() const { return sizeof(std::int64_t) + value_bytes_; }
  void WriteRun();
  void QueueNextOf(std::size_t number);

  const std::size_t value_bytes_;
  const std::size_t memory_bytes_;
  const std::size_t rows_in_a_run_;
  ScratchFile file_;
  std::vector<Entry> pending_;
  std::vector<std::byte> pending_values_;
  std::vector<Run> runs_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> heads_;
};

}  // namespace kvstore::checkpoint
