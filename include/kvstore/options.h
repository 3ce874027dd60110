#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "kvstore/export.h"

namespace kvstore {

// A number, a boolean, text or a list of numbers.
class OptionValue {
 public:
  using Variant = std::variant<double, bool, std::string, std::vector<double>>;

  template <typename T>
    requires(std::is_arithmetic_v<T> && !std::same_as<T, bool>)
  OptionValue(T number) : value_(static_cast<double>(number)) {}
  OptionValue(bool flag) : value_(flag) {}
  OptionValue(const char* text) : value_(std::string(text)) {}
  OptionValue(std::string text) : value_(std::move(text)) {}
  OptionValue(std::vector<double> list) : value_(std::move(list)) {}
  OptionValue(std::initializer_list<double> list) : value_(std::vector<double>(list)) {}

  const Variant& variant() const { return value_; }
  bool operator==(const OptionValue&) const = default;

 private:
  Variant value_;
};

// Named values, such as {{"lr", 0.05}, {"nesterov", true}, {"betas", {0.9, 0.999}}}.
class KVSTORE_API Options {
 public:
  using Map = std::map<std::string, OptionValue, std::less<>>;

  Options() = default;
  Options(std::initializer_list<Map::value_type> values) : values_(values) {}

  // Adds or replaces a value.
  Options& Set(std::string name, OptionValue value);
  bool Has(std::string_view name) const { return values_.contains(name); }

  // Each throws kNotFound if `name` is absent, and kInvalidArgument if it holds another kind.
  double Number(std::string_view name) const;
  bool Flag(std::string_view name) const;
  const std::string& Text(std::string_view name) const;
  const std::vector<double>& List(std::string_view name) const;

  Map::const_iterator begin() const { return values_.begin(); }
  Map::const_iterator end() const { return values_.end(); }
  bool operator==(const Options&) const = default;

 private:
  Map values_;
};

}  // namespace kvstore
