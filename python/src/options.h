// Converts options between the library's type and a Python dict, for the bindings. Neither function
// needs the GIL.

#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <string>

#include "kvstore/options.h"

namespace kvstore::python {

// The form that nanobind converts to and from a dict.
using OptionDict = std::map<std::string, OptionValue::Variant>;

inline Options ToOptions(const OptionDict& dict) {
  Options options;
  for (const auto& [name, value] : dict) {
    options.Set(name, std::visit([](const auto& held) { return OptionValue(held); }, value));
  }
  return options;
}

inline OptionDict ToDict(const Options& options) {
  OptionDict dict;
  for (const auto& [name, value] : options) dict.emplace(name, value.variant());
  return dict;
}

}  // namespace kvstore::python
