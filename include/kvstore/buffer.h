#pragma once

#include <cstddef>
#include <memory>

namespace kvstore {

// Bytes that stay valid while any copy of `owner` lives. Any thread may drop the last copy.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::shared_ptr<void> owner;
};

}  // namespace kvstore
