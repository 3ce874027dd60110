#include "node/guarded_van.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/memory.h"
#include "base/rare_log.h"
#include "node/handshake.h"
#include "protocol/frame.h"
#include "van/pending_connections.h"

namespace kvstore {
namespace {

constexpr const char* kNoToken =
    "the peer has no token of this job, and so may belong to another. Check its address, and end "
    "the processes of earlier jobs.";
constexpr const char* kTampered =
    "a message was changed on its way. Look at the network between the two nodes.";

static_assert(kSealBytes == kFramePrefixBytes + SealedStream::kOverhead);

std::span<const std::byte> SpanOf(std::string_view text) { return std::as_bytes(std::span(text)); }

class GuardedVan final : public Van, private Van::Receiver {
 public:
  GuardedVan(std::unique_ptr<Van> van, std::string pass, bool seals_tensors)
      : pass_(std::move(pass)), seals_tensors_(seals_tensors), van_(std::move(van)) {}

  std::string Listen(const std::string& address) override { return van_->Listen(address); }
  int PrepareToSleep() override { return van_->PrepareToSleep(); }

  // The greeting waits for the first message, so that a mere probe stays silent.
  Connection Connect(const std::string& address) override {
    const Connection connection = van_->Connect(address);
    Add(connection, Handshake::Side::kDialer).shown = true;
    return connection;
  }

  void Send(Connection to, Message message) override {
    Link* link = Find(to);
    if (link == nullptr) return;
    if (link->handshake.done()) return Transmit(to, *link, std::move(message));
    if (link->held.empty()) Greet(to, link->handshake.Begin());
    link->held.push_back(std::move(message));
  }

  void Disconnect(Connection connection) override {
    Forget(connection);
    van_->Disconnect(connection);
  }

  bool Poll(Van::Receiver& receiver) override {
    receiver_ = &receiver;
    return van_->Poll(*this);
  }

 private:
  struct Link {
    Handshake handshake;
    // What the dialling side has been asked to send before the handshake is done.
    std::vector<Message> held;
    // The receiver knows of the connection.
    bool shown = false;
  };

  Buffer Place(Connection from, std::string_view header, std::size_t size) override {
    Link* link = Find(from);
    if (link == nullptr || !link->handshake.done()) {
      Refuse(from, kNoToken);
      return {};
    }
    if (!TravelsOpenly(header)) return {};
    link->shown = true;
    return receiver_->Place(from, header, size);
  }

  void OnMessage(Connection from, Message message) override {
    Link* link = Find(from);
    if (link == nullptr) link = &Accept(from);
    if (!link->handshake.done()) return OnGreeting(from, *link, message.header);
    if (!TravelsOpenly(message.header)) return OnSealed(from, *link, message);
    link->shown = true;
    receiver_->OnMessage(from, std::move(message));
  }

  void OnLost(Connection connection, std::string_view reason) override {
    if (Forget(connection)) receiver_->OnLost(connection, reason);
  }

  Link& Add(Connection connection, Handshake::Side side) {
    return *(links_[connection] = std::make_unique<Link>(Link{Handshake(pass_, side)}));
  }

  Link* Find(Connection connection) const {
    const auto found = links_.find(connection);
    return found == links_.end() ? nullptr : found->second.get();
  }

  Link& Accept(Connection from) {
    if (const std::optional<Connection> oldest = pending_connections_.Enter(from))
      Refuse(*oldest, PendingConnections::kFull);
    return Add(from, Handshake::Side::kListener);
  }

  // Returns whether the receiver knew of the connection.
  bool Forget(Connection connection) {
    pending_connections_.Leave(connection);
    const auto link = links_.extract(connection);
    return link && link.mapped()->shown;
  }

  void Refuse(Connection connection, const char* reason) {
    const bool shown = Forget(connection);
    van_->Disconnect(connection);
    if (!shown || reason == kTampered) refusals_.Note(reason);
    if (shown) receiver_->OnLost(connection, reason);
  }

  void Greet(Connection to, const std::string& greeting) {
    van_->Send(to, {.header = FramePrefix(FrameKind::kGreeting) + greeting});
  }

  void OnGreeting(Connection from, Link& link, std::string_view header) {
    const std::optional<Frame> frame = ParseFrame(header);
    const std::optional<std::string> answer = frame && frame->kind == FrameKind::kGreeting
                                                  ? link.handshake.Hear(frame->content)
                                                  : std::nullopt;
    if (!answer) return Refuse(from, kNoToken);
    if (!answer->empty()) Greet(from, *answer);
    if (!link.handshake.done()) return;
    pending_connections_.Leave(from);
    for (Message& message : std::exchange(link.held, {})) Transmit(from, link, std::move(message));
  }

  bool TravelsOpenly(std::string_view header) const {
    if (seals_tensors_) return false;
    const std::optional<Frame> frame = ParseFrame(header);
    return !frame || frame->kind == FrameKind::kBatch;
  }

  // The body's size labels both parts, so that neither can be passed off as a whole message.
  void Transmit(Connection to, Link& link, Message message) {
    if (TravelsOpenly(message.header)) return van_->Send(to, std::move(message));
    SealedStream& stream = link.handshake.outgoing();
    const Buffer& body = message.body;
    Message sealed = {.header = FramePrefix(FrameKind::kSealed)};
    sealed.header.resize(message.header.size() + kSealBytes);
    stream.Seal(SpanOf(message.header), body.size, &sealed.header[kFramePrefixBytes]);
    if (body.size > 0) {
      sealed.body = pool_.Take(body.size + SealedStream::kOverhead);
      stream.Seal({body.data, body.size}, body.size, sealed.body.data);
    }
    van_->Send(to, std::move(sealed));
  }

  void OnSealed(Connection from, Link& link, const Message& sealed) {
    constexpr std::size_t kOverhead = SealedStream::kOverhead;
    const std::optional<Frame> frame = ParseFrame(sealed.header);
    if (!frame || frame->kind != FrameKind::kSealed || frame->content.size() < kOverhead)
      return Refuse(from, kTampered);
    SealedStream& stream = link.handshake.incoming();
    const std::size_t size = sealed.body.size - std::min(sealed.body.size, kOverhead);
    Message message = {.header = std::string(frame->content.size() - kOverhead, '\0')};
    if (!stream.Open(SpanOf(frame->content), size, message.header.data()))
      return Refuse(from, kTampered);
    link.shown = true;
    if (size > 0) {
      message.body = receiver_->Place(from, message.header, size);
      if (Find(from) == nullptr) return;
      if (message.body.size == 0) message.body = pool_.Take(size);
      if (!stream.Open({sealed.body.data, sealed.body.size}, size, message.body.data))
        return Refuse(from, kTampered);
    }
    receiver_->OnMessage(from, std::move(message));
  }

  const std::string pass_;
  const bool seals_tensors_;
  const std::unique_ptr<Van> van_;
  Van::Receiver* receiver_ = nullptr;
  absl::flat_hash_map<Connection, std::unique_ptr<Link>> links_;
  PendingConnections pending_connections_ = PendingConnections::ForGreetingPeers();
  RareLog refusals_{kRefusedConnection};
  BufferPool pool_;
};

}  // namespace

proto::Pass IssuePass(const Config& config) {
  proto::Pass pass;
  if (config.secret.empty()) return pass;
  pass.set_key(std::string(TextOf(RandomKey())));
  pass.set_encrypt(config.encrypt.value_or(false));
  return pass;
}

std::unique_ptr<Van> Guard(std::unique_ptr<Van> van, const proto::Pass& pass, bool seals_tensors) {
  if (pass.key().empty()) return van;
  // Hashed, so that its length need not be trusted.
  return std::make_unique<GuardedVan>(std::move(van), std::string(TextOf(Blake2b(pass.key()))),
                                      seals_tensors);
}

std::unique_ptr<Van> GuardNetwork(std::unique_ptr<Van> van, const proto::Pass& pass,
                                  const Config& config) {
  // The zmq van encrypts tensors by itself.
  return Guard(std::move(van), pass, pass.encrypt() && config.van != "zmq");
}

}  // namespace kvstore
