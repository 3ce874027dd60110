#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "ndarray/access.h"
#include "protocol/batch.h"
#include "protocol/control.h"
#include "protocol/frame.h"
#include "scheduler/layout.h"
#include "worker/transfer.h"

namespace kvstore {

inline Instant At(Duration since_start) { return Instant(since_start); }

// Adds a server, and returns its id.
inline ServerId AddServer(proto::JobMap& map, int rank, const std::string& host = "h") {
  proto::NodeSlot& slot = *map.add_servers();
  slot.set_rank(rank);
  slot.mutable_node()->set_host(host);
  slot.mutable_node()->set_incarnation(std::uint64_t{1000} * map.servers_size());
  return map.servers_size() - 1;
}

// The first map of a job.
inline proto::JobMap MapOf(int workers, int servers, int shards = 4096, int replicas = 2) {
  proto::JobMap map;
  map.mutable_version()->set_number(1);
  map.set_replicas(replicas);
  map.set_lanes(1);
  for (int rank = 0; rank < workers; ++rank) map.add_workers()->set_rank(rank);
  for (int rank = 0; rank < servers; ++rank) AddServer(map, rank);
  DealShards(map, shards, servers);
  return map;
}

inline std::shared_ptr<const JobMap> Parsed(const proto::JobMap& map) {
  return JobMap::FromProto(map).value();
}

inline KeySpec SpecOf(const std::string& name, std::int64_t floats) {
  return KeySpec::For(name, NDArray::Empty({floats}), /*unsplit=*/false).value();
}

inline Buffer Floats(const std::vector<float>& values) {
  return ArrayAccess::Bytes(NDArray::FromVector(values));
}

inline std::shared_ptr<const Note> SettingsOf(const std::string& optimizer,
                                              const Options& options = {}) {
  return std::make_shared<Note>(Note{ToProto(optimizer, options).SerializeAsString()});
}

inline std::shared_ptr<Transfer> TransferOf(Call call, const JobMap& map) {
  auto transfer = std::make_shared<Transfer>(call);
  transfer->Add(call, map);
  return transfer;
}

inline absl::StatusOr<Batch> ParseBatch(const Message& message) {
  const std::optional<Frame> frame = ParseFrame(message.header);
  if (!frame || frame->kind != FrameKind::kBatch) return absl::InvalidArgumentError("no batch");
  return Batch::Parse(frame->content, message.body);
}

// A message with one record.
inline Message Pack(const Record& record, const Buffer& payload = {},
                    const std::shared_ptr<const Note>& settings = {}, std::uint64_t credit = 0) {
  BufferPool pool;
  std::vector<Outgoing> out;
  BatchWriter writer(0, pool, out);
  writer.GiveCredit(credit);
  writer.AddInPlace(record, payload, settings);
  writer.Flush();
  return out.at(0).message;
}

}  // namespace kvstore
