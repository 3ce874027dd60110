#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kvstore {

inline constexpr std::uint32_t kWireVersion = 2;
inline constexpr std::size_t kFramePrefixBytes = 8;

enum class FrameKind : std::uint8_t {
  // Has no content: it answers a frame of another version, so that the sender can name ours.
  kVersion = 0,
  kControl = 1,
  kBatch = 2,
  // These two end in a GuardedVan.
  kGreeting = 3,
  kSealed = 4,
};

// Every message's header starts with "KVS", its kind and the version, in every version.
struct Frame {
  FrameKind kind;
  std::uint32_t version;
  std::string_view content;
};

// The start of a header, to which the content is appended.
std::string FramePrefix(FrameKind kind, std::uint32_t version = kWireVersion);

// Nothing if this is not a kvstore message.
std::optional<Frame> ParseFrame(std::string_view header);

}  // namespace kvstore
