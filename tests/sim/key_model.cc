#include "sim/key_model.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "ndarray/access.h"
#include "protocol/key_spec.h"
#include "updater/catalog.h"
#include "updater/parameter.h"

namespace kvstore::sim {
namespace {

template <typename T>
void Smooth(UpdateArgs& args) {
  const auto rate = static_cast<T>(args.hyperparameters.Number("lr"));
  const std::span<T> weight = args.weight.Write<T>();
  const std::span<T> average = args.state[0].Write<T>();
  const std::span<const T> gradient = args.gradient.Read<T>();
  for (std::size_t i = 0; i < weight.size(); ++i) {
    average[i] += (gradient[i] - average[i]) / static_cast<T>(args.step + 1);
    weight[i] -= rate * average[i];
  }
}

// Integers that are added. Each push sets its own bit, so a value is the set of pushes that it
// holds, and one that is applied twice clears its bit. A floor is such a set.
class Tally final : public KeyModel {
 public:
  Tally(const Plan& plan, const KeyPlan& key) : KeyModel(plan, key), fullest_(floors_.size()) {}

  NDArray FirstValue() const override {
    return Make([&](int i) { return First(i); });
  }
  // Rotated, so that no element can stand in for another.
  NDArray Gradient(int rank, int round) const override {
    return Make([&](int i) { return std::rotl(TurnOf(rank, round), i); });
  }

 private:
  std::uint64_t First(int element) const { return Dice(KeyIdOf(key_.name) + element).Bits(); }

  template <typename Element>
  NDArray Make(const Element& element) const {
    std::vector<std::int64_t> values(key_.size);
    for (int i = 0; i < key_.size; ++i) values[i] = static_cast<std::int64_t>(element(i));
    return NDArray::FromVector(values);
  }

  Turns Decode(const std::byte* value, std::int64_t element) const {
    std::uint64_t word = 0;
    std::memcpy(&word, value + element * sizeof(word), sizeof(word));
    return std::rotr(word - First(static_cast<int>(element)), static_cast<int>(element));
  }

  std::uint64_t Raise(std::uint64_t floor, Turns applied) const override {
    return floor | (applied & ~key_.skips);
  }

  std::optional<std::string> Check(const Read& read, Block block, const std::byte* value) override {
    const Turns held = Decode(value, block.begin);
    const auto wrong = [&](const char* why, Turns others) {
      return absl::StrFormat("it holds the pushes %016x, %s %016x", held, why, others);
    };
    for (std::int64_t i = block.begin; i < block.end; ++i) {
      if (Decode(value, i) != held) return wrong("but another element", Decode(value, i));
    }
    const Turns allowed = begun() & ~key_.skips & FirstRounds(read.rounds.value_or(kMostRounds));
    if ((held & ~allowed) != 0) return wrong("and must not hold", held & ~allowed);
    const Turns needed = Raise(read.floors[block.index], read.follows);
    if ((needed & ~held) != 0) return wrong("and lacks", needed & ~held);
    Turns& fullest = fullest_[block.index];
    if ((held & ~fullest) != 0 && (fullest & ~held) != 0)
      return wrong("which cannot come before or after another read's", fullest);
    fullest |= held;
    floors_[block.index] |= held;
    return std::nullopt;
  }

  std::vector<Turns> fullest_;
};

// A key whose values are worked out beforehand, on one whole copy. In a synchronous store there is
// one for each round. In an asynchronous one all gradients are alike, so that their order does not
// matter, and there is one for each push. A floor is an index among them.
class Trajectory final : public KeyModel {
 public:
  Trajectory(const Plan& plan, const KeyPlan& key) : KeyModel(plan, key) {
    const NDArray first = FirstValue();
    Parameter parameter(key.dtype, key.size, ArrayAccess::Bytes(first).data, pool_);
    std::optional<Parameter> saved;
    values_.push_back(parameter.value());
    bool exists = false;
    for (const Step& step : plan.steps) {
      exists |= step.kind == Step::kInit && &plan.keys[step.operand] == &key;
      if (!exists) continue;
      if (step.kind == Step::kSave || step.kind == Step::kPeriodicSave) saved = parameter;
      if (step.kind == Step::kTrain) Train(step, parameter);
      if (step.kind != Step::kLoad) continue;
      if (saved) parameter = *saved;
      values_.push_back(parameter.value());
    }
  }

  NDArray FirstValue() const override { return Noise(0); }
  NDArray Gradient(int rank, int round) const override {
    return Noise(plan_.synchronous() ? TurnOf(rank, round) : 1);
  }

 private:
  NDArray Noise(std::uint64_t salt) const {
    Dice dice(KeyIdOf(key_.name) ^ salt);
    std::vector<float> values(key_.size);
    for (float& value : values) value = static_cast<float>(dice.Between(-9999, 9999)) / 77;
    return NDArray::FromVector(values).AsType(key_.dtype);
  }

  void Train(const Step& step, Parameter& parameter) {
    static const UpdaterCatalog& catalog = *new UpdaterCatalog(MakeRegistry());
    Options options = key_.options;
    if (!key_.IsTally()) options.Set("lr", step.learning_rate);
    const auto rule = ValueOrThrow(catalog.Bind(key_.optimizer, options));
    const Shape shape = {key_.size};
    const auto update = [&](Gradients gradients) {
      if (!gradients.empty())
        ThrowIfError(parameter.Update(*rule, {key_.name, shape, 0}, gradients));
      values_.push_back(parameter.value());
    };
    std::vector<NDArray> arrays;
    std::vector<const std::byte*> gradients;
    for (int rank = 0; rank < plan_.config.num_workers; ++rank) {
      if (!step.Involves(rank) || (key_.skips & TurnOf(rank, step.round)) != 0) continue;
      gradients.push_back(ArrayAccess::Bytes(arrays.emplace_back(Gradient(rank, step.round))).data);
    }
    if (plan_.synchronous()) return update(gradients);
    for (const std::byte*& gradient : gradients) update({&gradient, 1});
  }

  std::uint64_t Raise(std::uint64_t floor, Turns applied) const override {
    if (!plan_.synchronous())
      return std::max<std::uint64_t>(floor, std::popcount(applied & ~key_.skips));
    int rounds = key_.first_round;
    while ((applied & ~FirstRounds(rounds)) != 0) ++rounds;
    return std::max<std::uint64_t>(floor, rounds - key_.first_round);
  }

  std::uint64_t Ceiling(const Read& read) const {
    if (!plan_.synchronous()) return std::popcount(begun() & ~key_.skips);
    int rounds = read.rounds.value_or(kMostRounds);
    while ((planned() & FirstRounds(rounds) & ~begun()) != 0) --rounds;
    return std::min<std::uint64_t>(rounds - key_.first_round, values_.size() - 1);
  }

  std::optional<std::string> Check(const Read& read, Block block, const std::byte* value) override {
    const std::size_t offset = block.begin * SizeOf(key_.dtype);
    const std::size_t bytes = (block.end - block.begin) * SizeOf(key_.dtype);
    const auto matches = [&](const Buffer& known) {
      return std::memcmp(known.data + offset, value + offset, bytes) == 0;
    };
    const std::uint64_t floor = Raise(read.floors[block.index], read.follows);
    const std::uint64_t ceiling = Ceiling(read);
    for (std::uint64_t i = floor; i <= ceiling; ++i) {
      if (!matches(values_[i])) continue;
      floors_[block.index] = std::max(floors_[block.index], i);
      return std::nullopt;
    }
    const auto actual = std::ranges::find_if(values_, matches);
    return absl::StrFormat("it should be as after %d to %d updates, and is %s", floor, ceiling,
                           actual == values_.end()
                               ? "no value that it ever has"
                               : absl::StrFormat("as after %d", actual - values_.begin()));
  }

  BufferPool pool_;
  std::vector<Buffer> values_;
};

}  // namespace

Registry MakeRegistry() {
  const auto update = [](UpdateArgs& args) {
    args.weight.dtype() == DType::kFloat64 ? Smooth<double>(args) : Smooth<float>(args);
  };
  Registry registry;
  registry.AddUpdater(kUserUpdater, {.update = update, .defaults = {{"lr", 0.5}}, .num_states = 1});
  return registry;
}

Turns FirstRounds(int rounds) {
  Turns turns = 0;
  for (int rank = 0; rank < kMostWorkers; ++rank) turns |= TurnOf(rank, 0) * ((1 << rounds) - 1);
  return turns;
}

std::unique_ptr<KeyModel> KeyModel::For(const Plan& plan, const KeyPlan& key) {
  // A Load takes pushes out again, which only a trajectory can follow.
  if (key.IsTally() && !plan.Has(Step::kLoad)) return std::make_unique<Tally>(plan, key);
  return std::make_unique<Trajectory>(plan, key);
}

KeyModel::KeyModel(const Plan& plan, const KeyPlan& key)
    : plan_(plan),
      key_(key),
      block_elements_(key.unsplit ? key.size
                                  : static_cast<std::int64_t>(plan.config.tuning.block_bytes /
                                                              SizeOf(key.dtype))) {
  floors_.resize((key.size + block_elements_ - 1) / block_elements_);
  for (const Step& step : plan.steps) {
    if ((step.kind != Step::kTrain && step.kind != Step::kLoad) || step.round < key.first_round)
      continue;
    for (int rank = 0; rank < plan.config.num_workers; ++rank) {
      if (step.Involves(rank)) planned_ |= TurnOf(rank, step.round);
    }
  }
}

void KeyModel::NoteAcknowledged(Turns turn) {
  acknowledged_ |= turn;
  for (std::uint64_t& floor : floors_) floor = Raise(floor, acknowledged_);
}

std::optional<std::string> KeyModel::EndRead(const Read& read, const std::byte* value) {
  for (std::size_t index = 0; index < floors_.size(); ++index) {
    const auto begin = static_cast<std::int64_t>(index) * block_elements_;
    const Block block{index, begin, std::min(begin + block_elements_, key_.size)};
    if (const auto wrong = Check(read, block, value))
      return absl::StrFormat("%s, block %d: %s", key_.name, index, *wrong);
  }
  return std::nullopt;
}

}  // namespace kvstore::sim
