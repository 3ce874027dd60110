#pragma once

#include <string>

#include "kvstore/options.h"

namespace kvstore {

// "a number", "a boolean", "text" or "a list".
const char* KindOf(const OptionValue& value);

// "0.05", "true", the text itself, or "[0.9, 0.999]". Numbers read back exactly.
std::string ToText(const OptionValue& value);

// "lr=0.05, nesterov=true".
std::string ToText(const Options& options);

}  // namespace kvstore
