#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "protocol/helpers.h"
#include "server/shard_store.h"

namespace kvstore {

// The payload of a push of rows that have one element.
inline Buffer RowsOf(const std::vector<std::int64_t>& ids, const std::vector<float>& gradients) {
  Buffer payload = AllocateBuffer(ids.size() * (sizeof(std::int64_t) + sizeof(float)));
  std::byte* next = std::ranges::copy(std::as_bytes(std::span(ids)), payload.data).out;
  std::ranges::copy(std::as_bytes(std::span(gradients)), next);
  return payload;
}

// All that decides a partition's future, the order of its records included.
inline std::string ContentsOf(const Partition& partition) {
  std::string contents = partition.layout().rule;
  contents.append(reinterpret_cast<const char*>(&partition.counters()),
                  sizeof(Partition::Counters));
  for (const Partition::Kind kind : Partition::kKinds) {
    const Buffer bytes = partition.Bytes(kind);
    contents += std::to_string(bytes.size);
    contents.append(reinterpret_cast<const char*>(bytes.data), bytes.size);
  }
  return contents;
}

// The logic of three servers that share one shard, with the test as their network and scheduler.
// Servers 0 and 1 begin as its primary and backup. Messages between servers wait to be delivered.
class ServerGroup {
 public:
  struct Answer {
    int rank;
    ReplyRecord record;
    Buffer payload;
  };

  // `memory` has each server's limit, if they have any.
  ServerGroup(const std::string& store_type, int workers,
              const std::vector<std::int64_t>& memory = {});

  // Every server adopts each change at once.
  void SetCopies(Copies copies);
  void SetWorker(int rank, proto::NodeSlot::State state);

  ShardStore& primary() { return *stores_[map_.primary(0)]; }
  // Whether a scheduler could take its next step.
  bool settled() const;
  // Introduces the key, and gives each block its first value.
  void Init(const KeySpec& key, const Buffer& value = {});
  // From a worker to the primary.
  void Send(int rank, const RequestRecord& record, const Buffer& payload = {},
            const std::shared_ptr<const Note>& settings = {});
  void Tell(int rank, const proto::Control& message);
  // Since the last call.
  std::vector<Answer> TakeAnswers();

  // What `from` has sent to its follower, and then what that has confirmed.
  void DeliverEntries(ServerId from, ServerId to);
  void DeliverConfirmations(ServerId from, ServerId to);
  // Until nothing is on its way.
  void DeliverAll();
  // Loses what is on its way in both directions, and connects again.
  void Cut(ServerId from, ServerId to);
  // How many records of each op have reached a server from another, since the last call.
  std::map<Op, int> TakeTraffic() { return std::exchange(traffic_, {}); }

 private:
  struct Link {
    SessionId session = 0;
    std::deque<Message> entries;
    std::deque<Message> confirmations;
  };

  void AdoptMap();
  void CollectEffects();
  Batch Receive(const Message& message);

  Config config_;
  proto::JobMap map_;
  // On each, worker r has session r + 1.
  std::vector<std::unique_ptr<ShardStore>> stores_;
  std::map<std::pair<ServerId, ServerId>, Link> links_;
  std::vector<Answer> answers_;
  std::map<Op, int> traffic_;
};

}  // namespace kvstore
