#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/memory.h"
#include "kvstore/van.h"
#include "ps/internal/customer.h"

// The wire format of ps-lite's packets and of flow control. Links encodes a packet on the thread
// that sends it, and decodes on its own thread.
namespace kvstore::pslite {

using ps::shim::Packet;

// A small packet is copied into one message. A large one becomes a message for
// each of its arrays, which are sent from where they lie. Changing this needs a new kWireVersion.
std::vector<Message> EncodePacket(const Packet& packet, BufferPool& pool);

// The requests of one app to one node.
struct Route {
  std::int32_t recipient;
  std::int32_t app_id;
  std::int32_t customer_id;

  auto operator<=>(const Route&) const = default;
};

// The request's `peer` must still be its recipient.
inline Route RouteOf(const Packet& request) {
  return {request.peer, request.app_id, request.customer_id};
}

// A credit or a probe; see flow_control.h.
struct FlowNotice {
  // The bytes that have been handled, or which of its prober's probes this is.
  std::uint64_t number;
  Route route;
  // The process that started the probe, and 0 in a credit.
  std::int32_t prober = 0;
};

Message EncodeNotice(const FlowNotice& notice);
// Returns nothing if it is another kind of message.
std::optional<FlowNotice> ParseNotice(std::string_view header);

// True for flow notices too. The other messages on a connection are the event loop's.
bool IsOfPacket(std::string_view header);

// Puts one connection's messages together again.
class PacketReader {
 public:
  // Returns the packet that this message completes. It shares the bodies, and its `peer` is still
  // the recipient.
  absl::StatusOr<std::optional<Packet>> Take(const Message& message);

 private:
  Packet partial_;
};

}  // namespace kvstore::pslite
