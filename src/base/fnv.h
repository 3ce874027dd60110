#pragma once

#include <cstdint>
#include <string_view>

namespace kvstore {

// The 64-bit FNV-1a hash, which unlike std::hash is the same in every build. Key ids and machine
// ids are made with it, on any thread, and all nodes must agree on them.
inline std::uint64_t Fnv1a(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace kvstore
