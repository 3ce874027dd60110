#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvstore/ndarray.h"
#include "kvstore/registry.h"
#include "sim/plan.h"

namespace kvstore::sim {

// The updaters that plans name.
Registry MakeRegistry();

// What one key's blocks may hold. Each block must behave as a single copy that takes every push
// once: a read is no older than what was acknowledged or read before it began, and holds nothing
// that has not been pushed.
class KeyModel {
 public:
  // What is known when a read begins.
  struct Read {
    // By block. What they mean is the model's business.
    std::vector<std::uint64_t> floors;
    // It must hold these pushes, and in a synchronous store no later round, if one is given.
    Turns follows = 0;
    std::optional<int> rounds;
  };

  // The references outlive the model.
  static std::unique_ptr<KeyModel> For(const Plan& plan, const KeyPlan& key);
  virtual ~KeyModel() = default;

  // Each is a new array.
  virtual NDArray FirstValue() const = 0;
  virtual NDArray Gradient(int rank, int round) const = 0;

  // A Skip and a Load take a turn too.
  void NoteBegun(Turns turn) { begun_ |= turn; }
  void NoteAcknowledged(Turns turn);
  Turns begun() const { return begun_; }
  // The turns of the whole program.
  Turns planned() const { return planned_; }

  Read BeginRead() const { return {floors_}; }
  // Returns what is wrong with the value, if anything.
  std::optional<std::string> EndRead(const Read& read, const std::byte* value);

 protected:
  struct Block {
    std::size_t index;
    std::int64_t begin;
    std::int64_t end;
  };

  KeyModel(const Plan& plan, const KeyPlan& key);

  // The least that a block holds once these turns have been applied, given that it held `floor`.
  virtual std::uint64_t Raise(std::uint64_t floor, Turns applied) const = 0;
  // Raises the block's floor to what has been read.
  virtual std::optional<std::string> Check(const Read& read, Block block,
                                           const std::byte* value) = 0;

  const Plan& plan_;
  const KeyPlan& key_;
  std::vector<std::uint64_t> floors_;

 private:
  std::int64_t block_elements_;
  Turns planned_ = 0;
  Turns begun_ = 0;
  Turns acknowledged_ = 0;
};

// Every rank's turns in the first `rounds` rounds.
Turns FirstRounds(int rounds);
// Every turn of one rank.
inline Turns TurnsOf(int rank) { return TurnOf(rank, 0) * ((1 << kMostRounds) - 1); }

}  // namespace kvstore::sim
