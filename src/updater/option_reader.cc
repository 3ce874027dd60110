#include "updater/option_reader.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/option_text.h"

namespace kvstore {

bool HasNan(const OptionValue& value) {
  if (const auto* number = std::get_if<double>(&value.variant())) return std::isnan(*number);
  const auto* list = std::get_if<std::vector<double>>(&value.variant());
  return list != nullptr && std::ranges::any_of(*list, [](double x) { return std::isnan(x); });
}

OptionReader::OptionReader(const std::string& rule_name, const Options& given)
    : rule_name_(rule_name), given_(given) {}

OptionValue OptionReader::Value(std::string_view name, OptionValue fallback) {
  defaults_.emplace_back(name, fallback);
  for (const auto& [given_name, value] : given_) {
    if (given_name != name) continue;
    if (value.variant().index() != fallback.variant().index()) {
      Refuse(absl::StrCat("'", given_name, "' is ", KindOf(value), " (", ToText(value), "). Give ",
                          KindOf(fallback), "."));
    } else if (HasNan(value)) {
      Refuse(absl::StrCat("'", given_name, "' is ", ToText(value), ". Give no NaN."));
    } else {
      return value;
    }
  }
  return fallback;
}

double OptionReader::Number(std::string_view name, double fallback, Range range) {
  const double number = std::get<double>(Value(name, fallback).variant());
  const auto refuse = [&](const char* wanted) {
    Refuse(absl::StrCat("'", std::string(name), "' is ", ToText(number), ". Give ", wanted, "."));
  };
  if (!std::isfinite(number)) refuse("a finite number");
  if (range == Range::kNonNegative && number < 0) refuse("a number that is 0 or more");
  return number;
}

bool OptionReader::Flag(std::string_view name) {
  return std::get<bool>(Value(name, false).variant());
}

void OptionReader::Refuse(std::string problem) {
  if (problem_.empty()) problem_ = std::move(problem);
}

absl::Status OptionReader::Finish() {
  for (const auto& option : given_) {
    const auto was_read = [&](const auto& read) { return read.first == option.first; };
    if (std::ranges::any_of(defaults_, was_read)) continue;
    // This comes first, as a misspelt name may be the cause of any other problem.
    problem_ = absl::StrCat("there is no option '", option.first, "'. Correct it or leave it out.");
    break;
  }
  if (problem_.empty()) return absl::OkStatus();

  Options defaults;
  for (const auto& [name, fallback] : defaults_) defaults.Set(std::string(name), fallback);
  return absl::InvalidArgumentError(absl::StrCat("optimizer '", rule_name_, "': ", problem_,
                                                 " Its options and defaults: ", ToText(defaults),
                                                 "."));
}

}  // namespace kvstore
