#include "checkpoint/table_json.h"

#include <initializer_list>
#include <utility>

#include "protocol/table_options.h"

namespace kvstore::checkpoint {
namespace {

int AsInt(JsonValue value) {
  const std::int64_t count = AsCount(value);
  Require(std::in_range<int>(count), "a count is too large");
  return static_cast<int>(count);
}

template <typename Enum>
Enum AsOneOf(JsonValue value, std::initializer_list<Enum> choices) {
  for (const Enum choice : choices) {
    if (IsText(value, NameOf(choice))) return choice;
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

TableOptions AsTableOptions(JsonValue entry, DType dtype) {
  return {.dim = AsCount(Member(entry, "dim")),
          .dtype = dtype,
          .init = AsOneOf(Member(entry, "init"),
                          {RowInit::kZeros, RowInit::kUniform, RowInit::kNormal}),
          .scale = AsNumber(Member(entry, "scale")),
          .seed = AsUnsigned(Member(entry, "seed")),
          .admit_after = AsInt(Member(entry, "admit_after")),
          .max_age = AsCount(Member(entry, "max_age")),
          .max_bytes = AsUnsigned(Member(entry, "max_bytes")),
          .when_full = AsOneOf(Member(entry, "when_full"), {WhenFull::kRefuse, WhenFull::kEvict}),
          .partitions = AsInt(Member(entry, "partitions"))};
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

StoredPartition AsPartition(JsonValue entry, std::int64_t step) {
  const JsonValue sweep = Member(entry, "sweep");
  const Partition::Counters counters = {
      .clock = static_cast<std::uint64_t>(AsCount(Member(entry, "clock"))),
      .step = step,
      .state_since = AsUnsigned(Member(entry, "state_since")),
      .refusals = AsUnsigned(Member(entry, "refusals")),
      .sweep = {AsUnsigned(Element(sweep, 0)), AsUnsigned(Element(sweep, 1))}};
  Require(counters.state_since <= counters.clock, "a partition's state is ahead of its clock");
  return {AsShape(Member(entry, "state_widths")), counters, AsUnsigned(Member(entry, "live_rows"))};
}

}  // namespace kvstore::checkpoint
