#include "kvstore/options.h"

#include <array>
#include <charconv>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/option_text.h"
#include "kvstore/error.h"

namespace kvstore {
namespace {

template <typename T>
const T& Get(const Options::Map& values, std::string_view name) {
  const auto found = values.find(name);
  if (found == values.end()) {
    throw Error(ErrorCode::kNotFound,
                absl::StrCat("there is no option '", std::string(name), "'. Set it first."));
  }
  if (const T* value = std::get_if<T>(&found->second.variant())) return *value;
  throw Error(ErrorCode::kInvalidArgument,
              absl::StrCat("option '", found->first, "' is ", KindOf(found->second), " (",
                           ToText(found->second), "). Give ", KindOf(OptionValue(T{})), "."));
}

std::string NumberText(double number) {
  std::array<char, 32> text{};
  // The fixed format keeps 100000 from becoming 1e+05.
  const auto end = std::to_chars(
      text.begin(), text.end(), number,
      number >= 1 && number < 1e16 ? std::chars_format::fixed : std::chars_format::general);
  return {text.data(), end.ptr};
}

}  // namespace

Options& Options::Set(std::string name, OptionValue value) {
  values_.insert_or_assign(std::move(name), std::move(value));
  return *this;
}

double Options::Number(std::string_view name) const { return Get<double>(values_, name); }

bool Options::Flag(std::string_view name) const { return Get<bool>(values_, name); }

const std::string& Options::Text(std::string_view name) const {
  return Get<std::string>(values_, name);
}

const std::vector<double>& Options::List(std::string_view name) const {
  return Get<std::vector<double>>(values_, name);
}

const char* KindOf(const OptionValue& value) {
  static constexpr std::array kKinds = {"a number", "a boolean", "text", "a list"};
  return kKinds.at(value.variant().index());
}

std::string ToText(const OptionValue& value) {
  const OptionValue::Variant& variant = value.variant();
  if (const auto* number = std::get_if<double>(&variant)) return NumberText(*number);
  if (const auto* flag = std::get_if<bool>(&variant)) return *flag ? "true" : "false";
  if (const auto* text = std::get_if<std::string>(&variant)) return *text;
  const auto append = [](std::string* out, double number) { *out += NumberText(number); };
  return "[" + absl::StrJoin(std::get<std::vector<double>>(variant), ", ", append) + "]";
}

std::string ToText(const Options& options) {
  return absl::StrJoin(options, ", ", [](std::string* out, const auto& option) {
    absl::StrAppend(out, option.first, "=", ToText(option.second));
  });
}

}  // namespace kvstore
