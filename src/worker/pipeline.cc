#include "worker/pipeline.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/prefetch.h"
#include "device/watcher.h"

namespace kvstore {
namespace {

using Phase = Timeline::Phase;

bool SendsWholeBlocks(Op op, const Transfer::Part& part) {
  return SendsValue(op) && !NamesRows(op) && part.key->table() == nullptr;
}

bool SendsFromGpu(Op op, const Transfer::Part& part) {
  return SendsWholeBlocks(op, part) && part.memory.sources.front().device.is_gpu();
}

}  // namespace

void Pipeline::Link::AbandonFetches() {
  for (const Fetching& each : std::exchange(fetching, {})) ready.push(each.request);
  bytes_fetching = 0;
}

Pipeline::Pipeline(std::shared_ptr<const JobMap> map, int lane, std::uint32_t epoch, Copier& copier,
                   BufferPool pool, Timeline* timeline, const Tuning& tuning)
    : lane_(lane),
      tuning_(tuning),
      copier_(copier),
      pool_(std::move(pool)),
      spans_(timeline),
      epoch_(epoch) {
  SetMap(std::move(map));
}

// What has been sent stays out: a server that no longer leads a block refuses it.
void Pipeline::SetMap(std::shared_ptr<const JobMap> map) {
  map_ = std::move(map);
  std::vector<Ready> ready;
  for (auto& [server, link] : links_) {
    link.AbandonFetches();
    for (; !link.ready.empty(); link.ready.pop()) ready.push_back(link.ready.top());
  }
  std::erase_if(links_, [&](const auto& each) { return !map_->Serves(each.first); });
  for (const ServerId server : LiveServers(map_->proto())) links_.try_emplace(server);
  for (const Ready& each : ready)
    links_.at(map_->PrimaryOf(each.key->spec->id(), each.block)).ready.push(each);
}

void Pipeline::OnLinkUp(ServerId server, std::uint64_t window, bool lends) {
  links_.at(server).connection = Connection{BatchWriter(server, pool_, effects_.messages, tuning_),
                                            window, lends, std::make_shared<char>()};
  proto::Control message;
  for (auto key = keys_.begin(); key != keys_.end();) {
    *message.mutable_introduce()->add_keys() = key->spec->ToProto();
    if (++key == keys_.end() || message.introduce().keys_size() == kKeysInAMessage) {
      effects_.messages.push_back({server, Encode(std::exchange(message, {}))});
    }
  }
  if (participation_ != Participation::kPresent)
    effects_.messages.push_back({server, Encode(Notice())});
}

void Pipeline::OnLinkDown(ServerId server) {
  links_.at(server).AbandonFetches();
  std::optional<Connection>& connection = links_.at(server).connection;
  Recall& recall = recalls_.emplace_back(Recall{std::move(connection->loan)});
  connection.reset();
  std::erase_if(effects_.messages, [&](const Outgoing& each) { return each.to == server; });
  for (KeyState& key : keys_) {
    for (std::uint32_t block = 0; !key.queue.empty() && block < key.blocks.size(); ++block) {
      BlockState& state = key.blocks[block];
      if (state.stage != BlockState::kSent || state.server != server) continue;
      state.stage = BlockState::kRecalled;
      recall.blocks.push_back({&key, block});
    }
  }
}

void Pipeline::ResendRecalled() {
  std::erase_if(recalls_, [&](const Recall& recall) {
    if (!IsSoleOwner(recall.loan)) return false;
    for (const BlockRef block : recall.blocks) Restart(block);
    return true;
  });
}

Pipeline::KeyState& Pipeline::StateOf(const std::shared_ptr<const KeySpec>& spec) {
  const auto [entry, is_new] = key_by_id_.try_emplace(spec->id());
  if (!is_new) return *entry->second;
  KeyState& key = *(entry->second = keys_.emplace(keys_.end()));
  key.spec = spec;
  key.blocks.resize(spec->num_blocks());
  for (std::uint32_t block = 0; block < key.blocks.size(); ++block) {
    if (map_->LaneOf(spec->id(), block) != lane_) continue;
    key.blocks[block].stage = BlockState::kIdle;
    ++key.own_blocks;
  }
  *introduction_.mutable_introduce()->add_keys() = spec->ToProto();
  if (introduction_.introduce().keys_size() == kKeysInAMessage) Introduce();
  return key;
}

void Pipeline::Introduce() {
  if (introduction_.has_introduce()) TellServers(std::exchange(introduction_, {}));
}

void Pipeline::Add(std::shared_ptr<Transfer> transfer) {
  if (holding_ && !IsScratch(transfer->parts.front().key->id()))
    return held_.push_back(std::move(transfer));
  const auto open = transfers_.insert(transfers_.end(), {std::move(transfer), 0, epoch_});
  const bool enters_round = EntersRound(open->transfer->op);
  for (const Transfer::Part& part : open->transfer->parts) {
    if ((part.lanes >> lane_ & 1) == 0) continue;
    ++open->parts_left;
    KeyState& key = StateOf(part.key);
    key.queue.push_back({open, &part, next_order_++, key.next_sequence, key.own_blocks});
    if (enters_round) steps_ = std::max(steps_, ++key.next_sequence);
    for (std::uint32_t block = 0; block < key.blocks.size(); ++block) Advance(key, block);
  }
  Introduce();
}

void Pipeline::Unblock(const Transfer* transfer) {
  const auto waiting = blocked_.extract(transfer);
  if (!waiting) return;
  for (const BlockRef block : waiting.mapped()) Restart(block);
}

void Pipeline::SetSequence(KeyId key, std::uint64_t sequence) {
  const auto known = key_by_id_.find(key);
  if (known == key_by_id_.end()) return;
  known->second->next_sequence = sequence;
  if (known->second->queue.empty()) known->second->encoders.clear();
}

void Pipeline::Restart(BlockRef block) {
  block.key->blocks[block.block].stage = BlockState::kIdle;
  Advance(*block.key, block.block);
}

void Pipeline::Advance(KeyState& key, std::uint32_t block) {
  BlockState& state = key.blocks[block];
  if (state.stage != BlockState::kIdle || state.position == key.front_position + key.queue.size()) {
    return;
  }
  const QueuedPart& queued = key.At(block);
  const Transfer& transfer = queued.transfer();
  spans_.Begin(*key.spec, block);
  if (transfer.blocked) {
    state.stage = BlockState::kBlocked;
    return blocked_[&transfer].push_back({&key, block});
  }
  if (NamesRows(transfer.op) && !BeginRows(key, block)) return;
  state.stage = BlockState::kReady;
  links_.at(map_->PrimaryOf(key.spec->id(), block))
      .ready.push({transfer.priority, block, queued.order, &key});
}

bool Pipeline::BeginRows(KeyState& key, std::uint32_t block) {
  QueuedPart& queued = key.At(block);
  RowTransfer& rows = *queued.part->rows;
  if (!queued.has_rows) {
    if (Copier::Ticket fetched = rows.Fetch(copier_, pool_); !fetched.landed()) {
      key.blocks[block].stage = BlockState::kFetchingRows;
      landings_.push_back({{&key, block}, std::move(fetched)});
      return false;
    }
    queued.has_rows = true;
  }
  rows.Sort();
  spans_.End(*key.spec, block, Phase::kCopy);
  if (Pushes(queued.transfer().op) || rows.NamesRowsOf(block)) return true;
  Land(key, block, rows.EndBlock(copier_));
  return false;
}

// The block is finished by a Flush, even if nothing is on its way.
void Pipeline::Land(KeyState& key, std::uint32_t block, Copier::Ticket ticket) {
  key.blocks[block].stage = BlockState::kLanding;
  landings_.push_back({{&key, block}, std::move(ticket)});
}

void Pipeline::OnLanded(BlockRef block) {
  KeyState& key = *block.key;
  if (key.blocks[block.block].stage == BlockState::kLanding) return FinishBlock(key, block.block);
  key.At(block.block).has_rows = true;
  Restart(block);
}

void Pipeline::SitOut(bool for_good) {
  participation_ = for_good ? Participation::kLeaving : Participation::kSittingOut;
  holding_ = true;
  TellServers(Notice());
}

proto::Control Pipeline::Notice() const {
  proto::Control message;
  proto::SitOut& notice = *message.mutable_sit_out();
  notice.set_epoch(epoch_);
  notice.set_for_good(participation_ == Participation::kLeaving);
  // Waiting for these keys first could deadlock: their rounds may need a worker that in turn waits
  // for this one to sit out another key.
  if (transfers_.empty()) return message;
  for (const KeyState& key : keys_) {
    if (!key.queue.empty()) notice.add_busy(key.spec->id());
  }
  return message;
}

void Pipeline::NextEpoch() {
  // Every round of the epoch has closed, and a release must not meet the next epoch's notice.
  release_.Clear();
  participation_ = Participation::kPresent;
  ++epoch_;
}

void Pipeline::Resume() {
  holding_ = false;
  for (auto& transfer : std::exchange(held_, {})) Add(std::move(transfer));
}

void Pipeline::Flush() {
  if (recalling()) ResendRecalled();
  for (; !landings_.empty() && landings_.front().ticket.landed(); landings_.pop_front())
    OnLanded(landings_.front().block);
  // In turn, so that every server has work early.
  for (bool sent = true; sent;) {
    sent = false;
    for (auto& [server, link] : links_) sent |= SendNext(server, link);
  }
  for (auto& [server, link] : links_) {
    if (link.connection) link.connection->writer.Flush();
  }
  if (release_.has_release()) TellServers(std::exchange(release_, {}));
  copier_.Submit();
}

void Pipeline::FetchAhead(Link& link) {
  while (!link.ready.empty() && link.bytes_fetching < link.connection->window) {
    const Ready next = link.ready.top();
    const QueuedPart& queued = next.key->At(next.block);
    if (!SendsFromGpu(queued.transfer().op, *queued.part)) return;
    const KeySpec& spec = *next.key->spec;
    spans_.End(spec, next.block, Phase::kQueue);
    const std::size_t size = spec.ByteCount(next.block);
    // What a codec reads must share no page with what a van lends, and may withdraw.
    const bool is_encoded = queued.part->compression.codec != Codec::kNone;
    link.fetching.push_back(
        {next,
         copier_.Fetch(queued.part->memory.sources.front() + spec.ByteOffset(next.block),
                       is_encoded ? copier_.Take(size) : RoomToFetch(*link.connection, size))});
    link.bytes_fetching += size;
    link.ready.pop();
  }
}

// Small blocks land side by side, as the body of their batch.
Buffer Pipeline::RoomToFetch(Connection& connection, std::size_t size) {
  if (size == 0 || connection.writer.TravelsAlone(size)) return copier_.Take(size);
  const std::size_t padded = NextPayloadOffset(size);
  Buffer& rest = connection.small_blocks;
  if (padded > rest.size) rest = copier_.Take(kFullBatchBytes);
  std::fill(rest.data + size, rest.data + padded, std::byte{0});
  Buffer room = SliceOf(rest, 0, size);
  rest.data += padded;
  rest.size -= padded;
  return room;
}

void Pipeline::PrefetchSource(const Ready& next) {
  const Transfer::Part& part = *next.key->At(next.block).part;
  if (part.rows || part.memory.sources.empty()) return;
  PrefetchStart(part.memory.sources.front().data + part.key->ByteOffset(next.block),
                part.key->ByteCount(next.block));
}

bool Pipeline::SendNext(ServerId server, Link& link) {
  if (!link.connection) return false;
  Connection& connection = *link.connection;
  FetchAhead(link);
  // The last block may overshoot the window, so that no block is too large to go.
  if (connection.credit_used >= connection.window) return false;
  if (!link.ready.empty() &&
      (link.fetching.empty() || link.fetching.front().request < link.ready.top())) {
    const Ready next = link.ready.top();
    const QueuedPart& queued = next.key->At(next.block);
    const Transfer::Part& part = *queued.part;
    if (const Op op = queued.transfer().op; !SendsFromGpu(op, part)) {
      link.ready.pop();
      if (!link.ready.empty()) PrefetchSource(link.ready.top());
      spans_.End(*part.key, next.block, Phase::kQueue);
      Buffer value;
      if (SendsWholeBlocks(op, part)) {
        value = {part.memory.sources.front().data + part.key->ByteOffset(next.block),
                 part.key->ByteCount(next.block)};
        // A smaller one is copied at once.
        if (connection.writer.TravelsAlone(value.size)) value.owner = connection.loan;
      }
      Send(server, connection, next, std::move(value));
      return true;
    }
  }
  if (link.fetching.empty() || !link.fetching.front().download.ticket.landed()) return false;
  Fetching fetched = std::move(link.fetching.front());
  link.fetching.pop_front();
  link.bytes_fetching -= fetched.download.bytes.size;
  Send(server, connection, fetched.request, std::move(fetched.download.bytes));
  return true;
}

void Pipeline::Send(ServerId server, Connection& connection, const Ready& request, Buffer value) {
  const KeySpec& spec = *request.key->spec;
  const QueuedPart& queued = request.key->At(request.block);
  const Transfer& transfer = queued.transfer();
  const Transfer::Part& part = *queued.part;
  const Buffer payload = PayloadOf(*request.key, request.block, std::move(value));
  const RequestRecord record = {.key = spec.id(),
                                .payload_bytes = payload.size,
                                .block = request.block,
                                .ticket = ++last_ticket_,
                                .op = transfer.op,
                                .codec = part.compression.codec,
                                .epoch = queued.open->epoch,
                                .sequence = queued.sequence,
                                .min_version = transfer.min_version,
                                .max_staleness = transfer.max_staleness};
  connection.credit_used += CreditFor(record, spec);
  ++connection.unanswered;
  BlockState& state = request.key->blocks[request.block];
  state = {state.position, BlockState::kSent,         server,
           record.ticket,  AnswerBytes(record, spec), state.refusals};
  // A pull that was cut off may have overwritten part of the gradient, if they share an array. But
  // then the push was confirmed, and this one is a duplicate.
  SendsFromGpu(transfer.op, part) && record.codec == Codec::kNone
      ? connection.writer.AddInPlace(record, payload, part.settings)
      : connection.writer.Add(record, payload, part.settings);
  spans_.End(spec, request.block, Phase::kCopy);
}

Buffer Pipeline::PayloadOf(KeyState& key, std::uint32_t block, Buffer value) {
  const QueuedPart& queued = key.At(block);
  const Transfer::Part& part = *queued.part;
  const Codec codec = part.compression.codec;
  if (part.rows) {
    return Pushes(queued.transfer().op) ? part.rows->PackPush(block, codec, scratch_)
                                        : part.rows->PackPull(block, scratch_);
  }
  if (codec == Codec::kNone) return value;
  key.encoders.resize(key.blocks.size());
  return key.encoders[block].Encode(part.compression, value, pool_);
}

Pipeline::KeyState* Pipeline::Awaiting(ServerId server, const Record& reply) {
  const auto found = key_by_id_.find(reply.key);
  if (found == key_by_id_.end() || reply.block >= found->second->blocks.size()) return nullptr;
  KeyState& key = *found->second;
  const BlockState& state = key.blocks[reply.block];
  if (state.stage != BlockState::kSent || state.server != server || state.ticket != reply.ticket)
    return nullptr;
  const bool fits = reply.op == Op::kRefused ? reply.payload_bytes == 0
                                             : reply.op == key.At(reply.block).transfer().op &&
                                                   reply.payload_bytes == state.answer_bytes;
  return fits ? &key : nullptr;
}

Buffer Pipeline::Place(ServerId server, std::string_view header, std::size_t size) {
  const Connection& connection = *links_.at(server).connection;
  const PeekedRecords replies(header);
  // A list is all on GPUs or all on the CPU, as a rule, so the first reply with a payload decides.
  std::size_t first = 0;
  while (first < replies.size() && replies[first].payload_bytes == 0) ++first;
  const Record reply = first < replies.size() ? replies[first] : Record{};
  KeyState* key = first < replies.size() ? Awaiting(server, reply) : nullptr;
  const bool alone = reply.payload_bytes == size && connection.writer.TravelsAlone(size);
  if (key == nullptr || !Pulls(reply.op) || (!alone && size > kLongestPackedBody)) return {};
  // Rows, and what is for a GPU, are read where the van has them, if it can lend that much.
  const bool lendable = size <= KeySpec::kBlockBytes;
  if (NamesRows(reply.op)) return lendable ? Buffer{} : pool_.Take(size);
  const Address target = key->At(reply.block).part->memory.targets.front();
  if (target.device.is_gpu()) return lendable && connection.lends ? Buffer{} : copier_.Take(size);
  if (!alone) return {};
  return {target.data + key->spec->ByteOffset(reply.block), size, connection.loan};
}

void Pipeline::OnBatch(ServerId server, const Batch& batch) {
  Connection& connection = *links_.at(server).connection;
  connection.credit_used -= std::min(connection.credit_used, batch.credit);
  PrefetchFor(batch);
  for (std::size_t i = 0; i < batch.records.size(); ++i) {
    const Record& reply = batch.records[i];
    KeyState* key = Awaiting(server, reply);
    if (key == nullptr) continue;
    --connection.unanswered;
    spans_.EndRoundTrip(*key->spec, reply.block, reply.As<ReplyRecord>().held_us);
    reply.op == Op::kRefused ? Restart({key, reply.block}) : Accept(*key, batch, i);
  }
}

void Pipeline::PrefetchFor(const Batch& replies) {
  if (replies.records.size() < 2) return;
  absl::InlinedVector<KeyState*, 128> keys;
  for (const Record& reply : replies.records) {
    const auto found = key_by_id_.find(reply.key);
    if (found != key_by_id_.end()) PrefetchObject(*keys.emplace_back(&*found->second));
  }
  for (KeyState* key : keys) {
    key->spec->Prefetch();
    if (!key->queue.empty()) PrefetchObject(*key->queue.front().part);
  }
  for (KeyState* key : keys) {
    if (key->queue.empty()) continue;
    const Transfer::Part& part = *key->queue.front().part;
    for (const auto& owner : part.memory.owners) __builtin_prefetch(owner.get());
    if (!part.rows && !part.memory.targets.empty())
      PrefetchStart(part.memory.targets.front().data, key->spec->nbytes());
  }
}

void Pipeline::Accept(KeyState& key, const Batch& batch, std::size_t index) {
  const auto reply = batch.records[index].As<ReplyRecord>();
  const QueuedPart& queued = key.At(reply.block);
  const Transfer::Part& part = *queued.part;
  const std::byte* payload = batch.PayloadData(index);
  const std::uint64_t known_refusals =
      std::exchange(key.blocks[reply.block].refusals, reply.refused_rows);
  if (ReplySummary* summary = part.summary.get()) {
    const std::lock_guard lock(queued.transfer().mutex);
    summary->applied = std::min(summary->applied, reply.applied);
    summary->version = std::min(summary->version, reply.version);
    summary->refused += reply.refused_rows - std::min(known_refusals, reply.refused_rows);
    std::int64_t rows = 0;
    if (reply.op == Op::kCountRows) std::memcpy(&rows, payload, sizeof(rows));
    summary->rows += rows;
  }
  if (!key.encoders.empty()) key.encoders[reply.block].End();
  Copier::Ticket ticket;
  if (reply.op == Op::kPullRows) {
    part.rows->Unpack(reply.block, payload);
    ticket = part.rows->EndBlock(copier_);
  } else if (Pulls(reply.op)) {
    ticket = copier_.Deliver(batch.Payload(index), part.memory.targets,
                             key.spec->ByteOffset(reply.block));
  }
  ticket.landed() ? FinishBlock(key, reply.block) : Land(key, reply.block, std::move(ticket));
}

void Pipeline::FinishBlock(KeyState& key, std::uint32_t block) {
  const bool was_last = --key.At(block).blocks_left == 0;
  spans_.End(*key.spec, block, Phase::kCopy);
  ++key.blocks[block].position;
  Restart({&key, block});
  if (was_last) Retire(key);
}

// Every block takes the transfers in order, so the one that has ended is the oldest.
void Pipeline::Retire(KeyState& key) {
  const KeyId id = key.spec->id();
  key.queue.front().part->EndLane();
  if (const auto open = key.queue.front().open; --open->parts_left == 0) {
    effects_.finished.push_back(std::move(open->transfer));
    transfers_.erase(open);
  }
  key.queue.pop_front();
  ++key.front_position;
  if (participation_ != Participation::kPresent && key.queue.empty())
    release_.mutable_release()->add_keys(id);
  if (IsScratch(id)) keys_.erase(key_by_id_.extract(id).mapped());
}

void Pipeline::TellServers(const proto::Control& message) {
  const Message encoded = Encode(message);
  for (const auto& [server, link] : links_) {
    if (link.connection) effects_.messages.push_back({server, encoded});
  }
}

std::shared_ptr<void> Pipeline::OwnerOfArrays() const { return MakeOneOwner(transfers_); }

bool Pipeline::Awaits(ServerId server) const {
  const Link& link = links_.at(server);
  return !link.ready.empty() || (link.connection && link.connection->unanswered > 0);
}

std::string Pipeline::AwaitedKey(ServerId server) const {
  const auto sent = [&](const BlockState& state) {
    return state.stage == BlockState::kSent && state.server == server;
  };
  for (const KeyState& key : keys_) {
    if (std::ranges::any_of(key.blocks, sent)) return key.spec->Label();
  }
  return "";
}

}  // namespace kvstore
