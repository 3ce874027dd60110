#pragma once

#include <cstddef>
#include <cstdint>

#include "kvstore/table.h"

// A row's initial value, as a pure function of the table's options and the id. Partition calls it
// to read a missing row and to create one, on any thread.
namespace kvstore {

// The value has the same bits on every machine and in every release, since saved tables rely on it.
void WriteFirstValue(const TableOptions& table, std::int64_t id, std::byte* row);

}  // namespace kvstore
