#pragma once

#include <string>

#include "kvstore/options.h"

// Formats option values as text, for error messages and for comparing settings. The configuration,
// the optimizers and the codecs call it, on any thread.
namespace kvstore {

// Returns "a number", "a boolean", "text" or "a list".
const char* KindOf(const OptionValue& value);

// Returns "0.05", "true", the text itself, or "[0.9, 0.999]". Numbers read back exactly.
std::string ToText(const OptionValue& value);

// Returns text such as "lr=0.05, nesterov=true".
std::string ToText(const Options& options);

}  // namespace kvstore
