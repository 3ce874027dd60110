#include "worker/pipeline.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace kvstore {

Pipeline::Pipeline(ShardMap map, const std::vector<std::uint64_t>& windows) : map_(std::move(map)) {
  for (const std::uint64_t window : windows) {
    const auto server = static_cast<int>(links_.size());
    links_.push_back({.writer = BatchWriter(server, pool_, effects_.messages), .window = window});
  }
}

void Pipeline::Add(std::shared_ptr<Transfer> transfer) {
  if (sitting_out_) return held_.push_back(std::move(transfer));
  KeyState& key = keys_[transfer->key->id()];
  const std::uint32_t num_blocks = transfer->key->num_blocks();
  // Also for the scratch key, whose size changes between calls.
  key.blocks.resize(num_blocks, {.position = key.front_position});
  if (key.epoch != epoch_) {
    // Workers may have sat out different numbers of rounds; each epoch counts them afresh.
    key.epoch = epoch_;
    key.next_round = 0;
  }
  transfer->order = next_order_++;
  transfer->round = key.next_round;
  transfer->blocks_left = num_blocks;
  if (EntersRound(transfer->op)) ++key.next_round;
  key.queue.push_back(std::move(transfer));
  for (std::uint32_t block = 0; block < num_blocks; ++block) Advance(key, block);
}

void Pipeline::Unblock(Transfer& transfer) {
  transfer.blocked = false;
  const auto key = keys_.find(transfer.key->id());
  if (key == keys_.end()) return;
  for (std::uint32_t block = 0; block < key->second.blocks.size(); ++block) {
    Advance(key->second, block);
  }
}

void Pipeline::Advance(KeyState& key, std::uint32_t block) {
  BlockState& state = key.blocks[block];
  if (state.stage != BlockState::kIdle || state.position == key.front_position + key.queue.size()) {
    return;
  }
  const Transfer& transfer = key.At(block);
  if (transfer.blocked) return;
  state.stage = BlockState::kReady;
  links_[map_.ServerOf(transfer.key->id(), block)].ready.push(
      {transfer.priority, block, transfer.order, &key});
}

void Pipeline::SitOut(bool for_good) {
  sitting_out_ = true;
  proto::Control message;
  proto::SitOut& notice = *message.mutable_sit_out();
  notice.set_epoch(epoch_);
  notice.set_for_good(for_good);
  // Waiting for these keys first could deadlock: their rounds may need a worker that in turn waits
  // for this one to sit out another key.
  for (const auto& [id, key] : keys_) {
    if (!key.queue.empty()) notice.add_busy(id);
  }
  TellServers(message);
}

void Pipeline::Resume() {
  // Every round of the epoch has closed, and a release must not meet the next epoch's notice.
  release_.Clear();
  sitting_out_ = false;
  ++epoch_;
  for (auto& transfer : std::exchange(held_, {})) Add(std::move(transfer));
}

void Pipeline::Flush() {
  // In turn, so that every server has work early.
  for (bool sent = true; sent;) {
    sent = false;
    for (Link& link : links_) sent |= SendNext(link);
  }
  for (Link& link : links_) link.writer.Flush();
  if (release_.has_release()) TellServers(std::exchange(release_, {}));
}

bool Pipeline::SendNext(Link& link) {
  // The last block may overshoot the window, so that no block is too large to go.
  if (link.ready.empty() || link.credit_used >= link.window) return false;
  const Ready next = link.ready.top();
  const Transfer& transfer = next.key->At(next.block);
  const KeySpec& spec = *transfer.key;
  const std::size_t bytes = spec.ByteCount(next.block);
  link.ready.pop();
  link.credit_used += CreditFor(transfer.op, bytes);
  ++link.unanswered;
  next.key->blocks[next.block].stage = BlockState::kSent;
  link.writer.Add({.key = spec.id(),
                   .round = transfer.round,
                   .block = next.block,
                   .epoch = next.key->epoch,
                   .op = transfer.op},
                  SendsValue(transfer.op)
                      ? SliceOf(transfer.source, spec.ByteOffset(next.block), bytes)
                      : Buffer{},
                  transfer.settings);
  return true;
}

Pipeline::KeyState* Pipeline::Awaiting(int server, const Record& reply) {
  const auto found = keys_.find(reply.key);
  if (found == keys_.end()) return nullptr;
  KeyState& key = found->second;
  if (reply.block >= key.blocks.size() || key.blocks[reply.block].stage != BlockState::kSent ||
      map_.ServerOf(reply.key, reply.block) != server) {
    return nullptr;
  }
  const Transfer& transfer = key.At(reply.block);
  const std::size_t bytes = Pulls(transfer.op) ? transfer.key->ByteCount(reply.block) : 0;
  const bool answers = reply.op == transfer.op && reply.epoch == key.epoch &&
                       reply.round == transfer.round && reply.payload_bytes == bytes;
  return answers ? &key : nullptr;
}

Buffer Pipeline::Place(int server, std::string_view header, std::size_t size) {
  const std::optional<Record> reply = PeekSoleRecord(header);
  KeyState* key = reply && reply->payload_bytes == size ? Awaiting(server, *reply) : nullptr;
  if (key == nullptr) return {};
  const Transfer& transfer = key->At(reply->block);
  return SliceOf(transfer.target, transfer.key->ByteOffset(reply->block), size);
}

absl::Status Pipeline::OnBatch(int server, const Batch& batch) {
  Link& link = links_[server];
  if (batch.credit > link.credit_used)
    return absl::InvalidArgumentError("it gives too much credit");
  absl::InlinedVector<KeyState*, 1> keys;
  keys.reserve(batch.records.size());
  for (const Record& reply : batch.records) {
    keys.push_back(Awaiting(server, reply));
    if (keys.back() == nullptr) return absl::InvalidArgumentError("it answers no request");
  }
  link.credit_used -= batch.credit;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Record& reply = batch.records[i];
    KeyState& key = *keys[i];
    BlockState& state = key.blocks[reply.block];
    // A duplicate within the batch.
    if (state.stage != BlockState::kSent) continue;
    Transfer& transfer = key.At(reply.block);
    if (reply.payload_bytes > 0) {
      std::byte* target = transfer.target.data + transfer.key->ByteOffset(reply.block);
      if (batch.PayloadData(i) != target)
        std::copy_n(batch.PayloadData(i), reply.payload_bytes, target);
    }
    --link.unanswered;
    state = {.position = state.position + 1};
    if (--transfer.blocks_left == 0) Retire(key);
    Advance(key, reply.block);
  }
  return absl::OkStatus();
}

// Every block takes the transfers in order, so the one that has ended is the oldest.
void Pipeline::Retire(KeyState& key) {
  const KeyId id = key.queue.front()->key->id();
  effects_.finished.push_back(std::move(key.queue.front()->done));
  key.queue.pop_front();
  ++key.front_position;
  if (sitting_out_ && key.queue.empty()) release_.mutable_release()->add_keys(id);
}

void Pipeline::TellServers(const proto::Control& message) {
  const Message encoded = Encode(message);
  for (int server = 0; server < std::ssize(links_); ++server) {
    effects_.messages.push_back({server, encoded});
  }
}

std::string Pipeline::AwaitedKey(int server) {
  for (auto& [id, key] : keys_) {
    for (std::uint32_t block = 0; block < key.blocks.size(); ++block) {
      if (key.blocks[block].stage == BlockState::kSent && map_.ServerOf(id, block) == server) {
        return key.At(block).key->Label();
      }
    }
  }
  return "";
}

}  // namespace kvstore
