#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kvstore/options.h"

namespace kvstore {

// The option that every rule takes.
inline constexpr const char* kMeanOption = "mean";

// Whether a number, or any number of a list, is NaN.
bool HasNan(const OptionValue& value);

// Gives a rule its options. What the rule asks for is what it accepts, so each option's name,
// default and range are written once. A read never fails: Finish reports the first problem.
// UpdaterCatalog::Bind creates one for each call, on the calling thread.
class OptionReader {
 public:
  enum class Range { kFinite, kNonNegative };

  // Both arguments, and the names given to the reads, outlive the reader.
  OptionReader(const std::string& rule_name, const Options& given);

  const std::string& rule_name() const { return rule_name_; }

  // Returns the given value, which must be of the default's kind and not NaN, or else the default.
  OptionValue Value(std::string_view name, OptionValue fallback);
  double Number(std::string_view name, double fallback, Range range = Range::kNonNegative);
  // A flag defaults to false.
  bool Flag(std::string_view name);

  // `problem` names the cause and the remedy.
  void Refuse(std::string problem);

  // Returns kInvalidArgument if an option was refused, or was given but never read.
  absl::Status Finish();

 private:
  const std::string& rule_name_;
  const Options& given_;
  std::vector<std::pair<std::string_view, OptionValue>> defaults_;
  std::string problem_;
};

}  // namespace kvstore
