#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "van/sodium.h"

// The cryptography behind Guard, with no I/O. A guarded van keeps a Handshake for each connection,
// and uses it on its event loop's thread.
namespace kvstore {

// One direction of a connection, in libsodium's secretstream: a part that was changed, dropped,
// repeated or moved does not open. `label` is authenticated too, but not sent.
class SealedStream {
 public:
  static constexpr std::size_t kOverhead = crypto_secretstream_xchacha20poly1305_ABYTES;
  static constexpr std::size_t kStartBytes = crypto_secretstream_xchacha20poly1305_HEADERBYTES;

  // Returns what the other end gives to StartOpening.
  std::string StartSealing(const Key256& key);
  void StartOpening(const Key256& key, std::string_view start);

  // `sealed` is kOverhead longer than `plain`. A failed Open leaves `plain` as it was.
  void Seal(std::span<const std::byte> plain, std::uint64_t label, void* sealed);
  [[nodiscard]] bool Open(std::span<const std::byte> sealed, std::uint64_t label, void* plain);

 private:
  crypto_secretstream_xchacha20poly1305_state state_ = {};
};

// How two nodes show each other that they have the job's pass:
//
//   dialer     its nonce
//   listener   its nonce, its token, the start of its stream
//   dialer     its token, the start of its stream
//
// A token is a MAC of both nonces under the pass, so it is good for one connection alone.
class Handshake {
 public:
  enum class Side : char { kDialer = 'D', kListener = 'L' };

  // `pass` outlives this.
  Handshake(std::string_view pass, Side side) : pass_(pass), side_(side) {}

  // The dialer's first greeting.
  std::string Begin() const { return std::string(TextOf(own_nonce_)); }
  // Returns the greeting to answer with, which may be empty; or nothing if the peer has failed.
  std::optional<std::string> Hear(std::string_view greeting);
  bool done() const { return done_; }

  // These two need done().
  SealedStream& outgoing() { return outgoing_; }
  SealedStream& incoming() { return incoming_; }

 private:
  std::string Prove();
  bool Verify(std::string_view proof);
  Key256 Derive(std::string_view purpose, Side of) const;

  std::string_view pass_;
  Side side_;
  Key256 own_nonce_ = RandomKey();
  // The dialer's, then the listener's.
  std::string nonces_;
  bool done_ = false;
  SealedStream outgoing_;
  SealedStream incoming_;
};

}  // namespace kvstore
