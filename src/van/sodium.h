#pragma once

#include <sodium.h>

#include <array>
#include <string_view>

#include "glog/logging.h"

// Thin wrappers of libsodium for 256-bit keys. The nodes' handshake and the zmq van's CURVE keys
// use them, on any thread.
namespace kvstore {

using Key256 = std::array<unsigned char, 32>;

inline const unsigned char* Unsigned(const void* bytes) {
  return static_cast<const unsigned char*>(bytes);
}

inline std::string_view TextOf(const Key256& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size()};
}

inline bool IsSameKey(std::string_view claimed, const Key256& key) {
  return claimed.size() == key.size() &&
         crypto_verify_32(Unsigned(claimed.data()), key.data()) == 0;
}

inline Key256 RandomKey() {
  CHECK_GE(sodium_init(), 0);
  Key256 key;
  randombytes_buf(key.data(), key.size());
  return key;
}

// Returns BLAKE2b of `input`. With a `key`, that is a MAC, and so also a way to derive keys.
inline Key256 Blake2b(std::string_view input, std::string_view key = {}) {
  CHECK_GE(sodium_init(), 0);
  Key256 hash;
  CHECK_EQ(crypto_generichash(hash.data(), hash.size(), Unsigned(input.data()), input.size(),
                              Unsigned(key.data()), key.size()),
           0);
  return hash;
}

}  // namespace kvstore
