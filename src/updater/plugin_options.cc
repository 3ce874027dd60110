#include "updater/plugin_options.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace kvstore {
namespace {

std::optional<OptionValue> ValueOf(const KVStoreOption& option) {
  switch (option.kind) {
    case KVSTORE_OPTION_NUMBER:
      return OptionValue(option.number);
    case KVSTORE_OPTION_FLAG:
      return OptionValue(option.number != 0);
    case KVSTORE_OPTION_TEXT:
      if (option.text == nullptr) return std::nullopt;
      return OptionValue(option.text);
    case KVSTORE_OPTION_LIST:
      if (option.list == nullptr && option.list_size > 0) return std::nullopt;
      return OptionValue(std::vector<double>(option.list, option.list + option.list_size));
    default:
      return std::nullopt;
  }
}

}  // namespace

KVStoreOption ToPluginOption(const std::string& name, const OptionValue& value) {
  KVStoreOption option = {.name = name.c_str()};
  if (const auto* number = std::get_if<double>(&value.variant())) {
    option.kind = KVSTORE_OPTION_NUMBER;
    option.number = *number;
  } else if (const auto* flag = std::get_if<bool>(&value.variant())) {
    option.kind = KVSTORE_OPTION_FLAG;
    option.number = *flag ? 1 : 0;
  } else if (const auto* text = std::get_if<std::string>(&value.variant())) {
    option.kind = KVSTORE_OPTION_TEXT;
    option.text = text->c_str();
  } else {
    const auto& list = std::get<std::vector<double>>(value.variant());
    option.kind = KVSTORE_OPTION_LIST;
    option.list = list.data();
    option.list_size = list.size();
  }
  return option;
}

absl::StatusOr<Options> FromPluginOptions(std::span<const KVStoreOption> options) {
  Options result;
  for (const KVStoreOption& option : options) {
    if (option.name == nullptr) {
      return absl::InvalidArgumentError("an option has no name. Name each, and check their count.");
    }
    if (result.Has(option.name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("option '", option.name, "' is listed twice. Remove one."));
    }
    std::optional<OptionValue> value = ValueOf(option);
    if (!value) {
      return absl::InvalidArgumentError(
          absl::StrCat("option '", option.name, "' has no value of kind ", option.kind,
                       ". Give a KVSTORE_OPTION_* kind, and set the field of that kind."));
    }
    result.Set(option.name, *std::move(value));
  }
  return result;
}

}  // namespace kvstore
