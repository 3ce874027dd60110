#pragma once

#include <string>
#include <vector>

// Lays out text tables for a terminal. The status and checkpoint commands call it, on kvctl's main
// thread.
namespace kvctl {

using Row = std::vector<std::string>;

// Returns a line for each row. All rows have the same number of cells, in UTF-8.
std::string Align(const std::vector<Row>& rows);

}  // namespace kvctl
