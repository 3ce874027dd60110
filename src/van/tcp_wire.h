#pragma once

#include <array>
#include <bit>
#include <cstdint>

// The tcp van's wire format, which its dialer, listener and streams share. The listener first sends
// one TcpMagic. After that each side sends messages: a TcpPrefix, the header and the body. A dialer
// of any lane but the first puts one more byte before its first message, so that all lanes can
// share a port.

namespace kvstore {

using TcpMagic = std::array<char, 4>;

// The last byte is the version of this format.
inline constexpr TcpMagic kTcpWelcome = {'K', 'V', 'W', 1};
inline constexpr TcpMagic kTcpOutOfDescriptors = {'K', 'V', 'D', 1};
inline constexpr TcpMagic kTcpMessage = {'K', 'V', 'M', 1};

// A dialer's lane byte is kTcpLaneByte plus its lane, which is less than kMostTcpLanes.
inline constexpr std::uint8_t kTcpLaneByte = 0x80;
inline constexpr int kMostTcpLanes = 64;

// The first byte of ZeroMQ's greeting, by which a peer with the wrong van is recognised.
inline constexpr char kZmqFirstByte = '\xff';

struct TcpPrefix {
  TcpMagic magic = kTcpMessage;
  std::uint32_t header_size = 0;
  std::uint64_t body_size = 0;
};
static_assert(sizeof(TcpPrefix) == 16 && std::endian::native == std::endian::little);

}  // namespace kvstore
