#include "checkpoint/json.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace kvstore::checkpoint {
namespace {

[[noreturn]] void ThrowSyntaxError(std::string_view text) {
  // This throws with the line and the column, unless the library has stopped at a NUL.
  [[maybe_unused]] const Json parsed = Json::parse(text);
  throw Malformed("a NUL byte follows its JSON");
}

void AppendString(std::string_view text, std::string& out) {
  out += '"';
  for (const char c : text) {
    if (static_cast<unsigned char>(c) >= ' ') {
      if (c == '"' || c == '\\') out += '\\';
      out += c;
    } else {
      const std::string quoted = Json(std::string(1, c)).dump();
      out.append(quoted, 1, quoted.size() - 2);
    }
  }
  out += '"';
}

}  // namespace

// Reads what a header is made of: structure, ASCII strings and unsigned numbers. It leaves every
// other token, and the wording of syntax errors, to the library, whose lexer is several times
// slower.
class JsonDocument::Parser {
 public:
  Parser(JsonDocument& document, std::string_view text)
      : values_(document.values_), free_(document.strings_.data()), text_(text), rest_(text) {}

  void ReadDocument() {
    if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
    ReadValue({}, 0);
    SkipSpace();
    Expect(rest_.empty());
  }

 private:
  using Kind = JsonValue::Kind;
  static constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  // This parser recurses, and so does Json::dump.
  static constexpr int kMaxDepth = 16;

  void ReadValue(std::string_view name, int depth) {
    Require(depth <= kMaxDepth, "it is nested too deeply");
    const std::size_t index = values_.size();
    JsonValue& value = values_.emplace_back();
    value.name_ = name;
    if (Take('"')) {
      value.kind_ = Kind::kString;
      value.text_ = ReadString();
      return;
    }
    const bool is_object = Take('{');
    if (!is_object && !Take('[')) return ReadScalar(value);
    value.kind_ = is_object ? Kind::kObject : Kind::kArray;
    for (bool is_first = true; !Take(is_object ? '}' : ']'); is_first = false) {
      Expect(is_first || Take(','));
      ReadValue(is_object ? ReadName() : std::string_view(), depth + 1);
    }
    values_[index].extent_ = static_cast<std::uint32_t>(values_.size() - index);
  }

  std::string_view ReadName() {
    Expect(Take('"'));
    const std::string_view name = ReadString();
    Expect(Take(':'));
    return name;
  }

  // The opening quote has been taken.
  std::string_view ReadString() {
    const std::string_view rest = rest_;
    char* out = free_;
    bool is_plain = true;
    std::size_t i = 0;
    for (; i < rest.size() && rest[i] != '"'; ++i) {
      if (rest[i] == '\\' && i + 1 < rest.size()) {
        ++i;
        is_plain &= rest[i] == '"' || rest[i] == '\\';
      }
      is_plain &= absl::ascii_isprint(rest[i]);
      *out++ = rest[i];
    }
    Expect(i < rest.size());
    if (!is_plain)
      out = std::ranges::copy(ParseToken({rest.data() - 1, i + 2}).get<std::string>(), free_).out;
    rest_.remove_prefix(i + 1);
    return {std::exchange(free_, out), out};
  }

  void ReadScalar(JsonValue& value) {
    const auto ends = [](char c) { return c == ',' || c == ']' || c == '}' || IsSpace(c); };
    const std::string_view token(rest_.begin(), std::ranges::find_if(rest_, ends));
    rest_.remove_prefix(token.size());
    if (token == "null") return;
    const auto [stop, error] =
        std::from_chars(token.data(), token.data() + token.size(), value.number_);
    if (error == std::errc() && stop == token.data() + token.size() &&
        (token.size() == 1 || token.front() != '0')) {
      value.kind_ = Kind::kUnsigned;
    } else if (token == "true" || token == "false") {
      value.kind_ = Kind::kBoolean;
    } else {
      // The library would skip a byte order mark, and stop at a NUL.
      Expect(std::ranges::all_of(token, absl::ascii_isprint));
      value.kind_ = Kind::kOtherNumber;
      value.number_ = std::bit_cast<std::uint64_t>(ParseToken(token).get<double>());
    }
  }

  Json ParseToken(std::string_view token) const {
    Json value = Json::parse(token, nullptr, /*allow_exceptions=*/false);
    Expect(!value.is_discarded());
    return value;
  }

  static bool IsSpace(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

  void SkipSpace() {
    while (!rest_.empty() && IsSpace(rest_.front())) rest_.remove_prefix(1);
  }

  bool Take(char c) {
    SkipSpace();
    if (!rest_.starts_with(c)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void Expect(bool is_json) const {
    if (!is_json) ThrowSyntaxError(text_);
  }

  std::vector<JsonValue>& values_;
  char* free_;
  std::string_view text_;
  std::string_view rest_;
};

// No string is longer than its JSON.
JsonDocument::JsonDocument(std::string_view text) : strings_(text.size(), '\0') {
  // This is a guess, which is enough for a part's header.
  values_.reserve(text.size() / 10);
  Parser(*this, text).ReadDocument();
}

JsonValue::Children JsonValue::Elements() const {
  Require(kind_ == Kind::kArray, "a list is something else");
  return {this + 1, this + extent_};
}

JsonValue::Children JsonValue::Members() const {
  Require(kind_ == Kind::kObject, "an object is something else");
  return {this + 1, this + extent_};
}

const JsonValue& JsonValue::Element(std::size_t index) const {
  for (const JsonValue& element : Elements()) {
    if (index-- == 0) return element;
  }
  throw Malformed("a list is too short");
}

const JsonValue& JsonValue::Member(std::string_view name) const {
  const JsonValue* found = nullptr;
  for (const JsonValue& member : Members()) {
    if (member.name_ == name) found = &member;
  }
  if (found == nullptr) throw Malformed("the member '" + std::string(name) + "' is missing");
  return *found;
}

std::string_view JsonValue::AsText() const {
  Require(kind_ == Kind::kString, "a string is something else");
  return text_;
}

std::string JsonValue::AsBytes() const {
  std::string bytes;
  Require(absl::CUnescape(std::string(AsText()), &bytes), "a name has a bad escape");
  return bytes;
}

double JsonValue::AsNumber() const {
  if (kind_ == Kind::kUnsigned) return static_cast<double>(number_);
  Require(kind_ == Kind::kOtherNumber, "a number is something else");
  return std::bit_cast<double>(number_);
}

std::uint64_t JsonValue::AsUnsigned() const {
  Require(kind_ == Kind::kUnsigned, "a count is not a whole number of 0 or more");
  return number_;
}

std::int64_t JsonValue::AsCount() const {
  Require(std::in_range<std::int64_t>(AsUnsigned()), "a count is too large");
  return static_cast<std::int64_t>(number_);
}

Shape JsonValue::AsShape() const {
  Shape shape;
  for (const JsonValue& extent : Elements()) shape.push_back(extent.AsCount());
  return shape;
}

std::string ObjectText(JsonMembers members) {
  std::ranges::sort(members, {}, &JsonMembers::value_type::first);
  std::size_t size = sizeof("{}");
  for (const auto& [name, value] : members) size += name.size() + value.size() + sizeof("\"\":");
  std::string text;
  text.reserve(size);
  text += '{';
  for (const auto& [name, value] : members) {
    if (text.size() > 1) text += ',';
    AppendString(name, text);
    text += ':';
    text += value;
  }
  text += '}';
  return text;
}

std::string StringText(std::string_view text) {
  std::string quoted;
  AppendString(text, quoted);
  return quoted;
}

std::string BytesText(const std::string& bytes) { return StringText(absl::CEscape(bytes)); }

}  // namespace kvstore::checkpoint
