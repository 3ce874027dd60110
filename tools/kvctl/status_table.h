#pragma once

#include <string>

#include "nlohmann/json_fwd.hpp"

// Formats the scheduler's JSON report for a terminal. `kvctl status` calls it, on the main thread.
namespace kvctl {

// Throws if the report lacks a field.
std::string FormatStatus(const nlohmann::ordered_json& report);

}  // namespace kvctl
