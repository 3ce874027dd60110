#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/stream.h"

namespace kvstore {

// Batches GPU launches for a list of keys, each of which would take less time than its launch. The
// local store creates one on the calling thread for a list call, and only that thread uses it.
// Failures throw Error.
//
// While it lives, the kernels and copies that the thread gives to the stream are collected, item by
// item. The first steps of all items are then issued together, with one launch for each kind of
// kernel and one batch of copies; then the second steps, and so on. So no item may touch what
// another writes.
class LaunchList {
 public:
  explicit LaunchList(const Stream& stream);
  // Drops what has not been submitted.
  ~LaunchList();
  LaunchList(const LaunchList&) = delete;
  LaunchList& operator=(const LaunchList&) = delete;

  // Returns this thread's list for the stream, or null.
  static LaunchList* Of(const Stream& stream);

  void NextItem() { next_step_ = 0; }
  void Add(std::int64_t n, const Kernel& kernel);
  // Both sides of the copy must be on the stream's GPU.
  void Add(const MemoryCopy& copy);
  // Whether the current item has collected work, which must be submitted before its other work.
  bool has_begun_item() const { return next_step_ > 0; }
  void Submit();
  // Submits, and collects no more.
  void Stop();

 private:
  // Loops of one kernel, laid out as in a LoopTable.
  struct Loops {
    Kernel kernel;
    std::vector<std::byte> table;
    std::vector<std::int32_t> loop_of_tile;
  };
  struct Step {
    std::vector<Loops> loops;
    std::vector<MemoryCopy> copies;
  };

  Step& NextStep();
  void Launch(const Loops& loops);

  const Stream stream_;
  std::vector<Step> steps_;
  std::size_t next_step_ = 0;
};

}  // namespace kvstore
