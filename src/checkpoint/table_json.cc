#include "checkpoint/table_json.h"

#include <initializer_list>
#include <utility>

#include "protocol/table_options.h"

namespace kvstore::checkpoint {
namespace {

int AsInt(const JsonValue& value) {
  const std::int64_t count = value.AsCount();
  Require(std::in_range<int>(count), "a count is too large");
  return static_cast<int>(count);
}

template <typename Enum>
Enum AsOneOf(const JsonValue& value, std::initializer_list<Enum> choices) {
  for (const Enum choice : choices) {
    if (value.Is(NameOf(choice))) return choice;
  }
  throw Malformed("a table has an unknown init or when_full");
}

}  // namespace

JsonMembers FromTableOptions(const TableOptions& options) {
  return {{"dim", absl::StrCat(options.dim)},
          {"init", StringText(NameOf(options.init))},
          {"scale", Json(options.scale).dump()},
          {"seed", absl::StrCat(options.seed)},
          {"admit_after", absl::StrCat(options.admit_after)},
          {"max_age", absl::StrCat(options.max_age)},
          {"max_bytes", absl::StrCat(options.max_bytes)},
          {"when_full", StringText(NameOf(options.when_full))},
          {"partitions", absl::StrCat(options.partitions)}};
}

TableOptions AsTableOptions(const JsonValue& entry, DType dtype) {
  return {
      .dim = entry.Member("dim").AsCount(),
      .dtype = dtype,
      .init = AsOneOf(entry.Member("init"), {RowInit::kZeros, RowInit::kUniform, RowInit::kNormal}),
      .scale = entry.Member("scale").AsNumber(),
      .seed = entry.Member("seed").AsUnsigned(),
      .admit_after = AsInt(entry.Member("admit_after")),
      .max_age = entry.Member("max_age").AsCount(),
      .max_bytes = entry.Member("max_bytes").AsUnsigned(),
      .when_full = AsOneOf(entry.Member("when_full"), {WhenFull::kRefuse, WhenFull::kEvict}),
      .partitions = AsInt(entry.Member("partitions"))};
}

JsonMembers FromPartition(const StoredPartition& partition) {
  const Partition::Counters& counters = partition.counters;
  return {{"state_widths", ArrayText(partition.state_widths)},
          {"live_rows", absl::StrCat(partition.live_rows)},
          {"clock", absl::StrCat(counters.clock)},
          {"state_since", absl::StrCat(counters.state_since)},
          {"refusals", absl::StrCat(counters.refusals)},
          {"sweep", ArrayText(counters.sweep)}};
}

StoredPartition AsPartition(const JsonValue& entry, std::int64_t step) {
  const JsonValue& sweep = entry.Member("sweep");
  const Partition::Counters counters = {
      .clock = static_cast<std::uint64_t>(entry.Member("clock").AsCount()),
      .step = step,
      .state_since = entry.Member("state_since").AsUnsigned(),
      .refusals = entry.Member("refusals").AsUnsigned(),
      .sweep = {sweep.Element(0).AsUnsigned(), sweep.Element(1).AsUnsigned()}};
  Require(counters.state_since <= counters.clock, "a partition's state is ahead of its clock");
  return {entry.Member("state_widths").AsShape(), counters, entry.Member("live_rows").AsUnsigned()};
}

}  // namespace kvstore::checkpoint
