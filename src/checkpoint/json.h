#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvstore/ndarray.h"
#include "nlohmann/json.hpp"

// Reading and writing JSON without the library's trees. A part's header has some twenty values for
// each key, and allocating each of them would be most of the cost of a save or a load.
//
// Reading is strict. It throws Malformed, or Json::exception if the text is not JSON.

namespace kvstore::checkpoint {

using Json = nlohmann::json;

class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void Require(bool condition, const char* otherwise) {
  if (!condition) throw Malformed(otherwise);
}

// A value in a JsonDocument, which it must not outlive.
class JsonValue {
 public:
  // The elements of an array, or the members of an object. It is its own iterator.
  struct Children {
    const JsonValue* next;
    const JsonValue* last;

    Children begin() const { return *this; }
    const JsonValue* end() const { return last; }
    const JsonValue& operator*() const { return *next; }
    void operator++() { next += next->extent_; }
    bool operator==(const JsonValue* other) const { return next == other; }
  };

  // Empty unless this is a member of an object.
  std::string_view name() const { return name_; }
  bool is_null() const { return kind_ == Kind::kNull; }
  bool Is(std::string_view text) const { return kind_ == Kind::kString && text_ == text; }

  Children Elements() const;
  Children Members() const;
  const JsonValue& Element(std::size_t index) const;
  // Of several members with one name, the last counts.
  const JsonValue& Member(std::string_view name) const;

  std::string_view AsText() const;
  // Undoes BytesText.
  std::string AsBytes() const;
  double AsNumber() const;
  // These three refuse negative numbers and fractions.
  std::uint64_t AsUnsigned() const;
  std::int64_t AsCount() const;
  Shape AsShape() const;

 private:
  friend class JsonDocument;
  enum class Kind { kNull, kBoolean, kUnsigned, kOtherNumber, kString, kArray, kObject };

  Kind kind_ = Kind::kNull;
  // A value's descendants follow it in memory. This counts them, and the value itself.
  std::uint32_t extent_ = 1;
  std::string_view name_;
  std::string_view text_;
  // An unsigned number, or the bits of any other as a double.
  std::uint64_t number_ = 0;
};

// Parsed JSON. It does not refer to `text` once it is made.
class JsonDocument {
 public:
  explicit JsonDocument(std::string_view text);
  JsonDocument(const JsonDocument&) = delete;
  JsonDocument& operator=(const JsonDocument&) = delete;

  const JsonValue& root() const { return values_.front(); }

 private:
  class Parser;

  std::vector<JsonValue> values_;
  std::string strings_;
};

// The following write what Json::dump would: no white space, and members in the order of their
// names.

// Each name with the JSON text of its value.
using JsonMembers = std::vector<std::pair<std::string_view, std::string>>;
std::string ObjectText(JsonMembers members);

// The elements are integers, or JSON texts.
template <typename Range>
std::string ArrayText(const Range& elements) {
  return absl::StrCat("[", absl::StrJoin(elements, ","), "]");
}

// `text` is UTF-8.
std::string StringText(std::string_view text);
// JSON holds only Unicode, so other bytes are written with C's escapes.
std::string BytesText(const std::string& bytes);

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
