#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kvstore/ndarray.h"
#include "nlohmann/json.hpp"

// Strict reading of JSON. These throw Malformed, and the library's own accessors Json::exception.

namespace kvstore::checkpoint {

using Json = nlohmann::json;

class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void Require(bool condition, const char* otherwise) {
  if (!condition) throw Malformed(otherwise);
}

// The library's conversions would take negative numbers and fractions, and iterate over a scalar.
std::uint64_t AsUnsigned(const Json& value);
std::int64_t AsCount(const Json& value);
const Json::array_t& AsArray(const Json& value);
Shape AsShape(const Json& value);

// JSON holds only Unicode, so other bytes are written with C's escapes.
Json FromBytes(const std::string& bytes);
std::string AsBytes(const Json& value);

// Returns decode(), or refuse(cause) if it finds its JSON malformed.
template <typename Decode, typename Refuse>
auto Decoding(const Decode& decode, const Refuse& refuse) -> decltype(decode()) {
  try {
    return decode();
  } catch (const Malformed& error) {
    return refuse(error.what());
  } catch (const Json::exception& error) {
    // The message starts with the exception's number in brackets.
    const std::string_view message = error.what();
    return refuse(std::string(message.substr(message.find(' ') + 1)));
  }
}

}  // namespace kvstore::checkpoint
