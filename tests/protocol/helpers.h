#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "ndarray/access.h"
#include "protocol/batch.h"
#include "protocol/control.h"
#include "protocol/frame.h"

namespace kvstore {

inline Instant At(Duration since_start) { return Instant(since_start); }

inline KeySpec SpecOf(const std::string& name, std::int64_t floats) {
  return KeySpec::For(name, NDArray::Empty({floats}), /*unsplit=*/false).value();
}

inline Buffer Floats(const std::vector<float>& values) {
  return ArrayAccess::Bytes(NDArray::FromVector(values));
}

inline std::shared_ptr<const WireSettings> SettingsOf(const std::string& optimizer,
                                                      const Options& options = {}) {
  return std::make_shared<WireSettings>(
      WireSettings{ToProto(optimizer, options).SerializeAsString()});
}

inline absl::StatusOr<Batch> ParseBatch(const Message& message) {
  const std::optional<Frame> frame = ParseFrame(message.header);
  if (!frame || frame->kind != FrameKind::kBatch) return absl::InvalidArgumentError("no batch");
  return Batch::Parse(frame->content, message.body);
}

// A message with one record.
inline Message Pack(const Record& record, Buffer payload = {},
                    const std::shared_ptr<const WireSettings>& settings = {},
                    std::uint64_t credit = 0) {
  BufferPool pool;
  std::vector<Outgoing> out;
  BatchWriter writer(0, pool, out);
  writer.GiveCredit(credit);
  writer.Add(record, std::move(payload), settings);
  writer.Flush();
  return out.at(0).message;
}

}  // namespace kvstore
