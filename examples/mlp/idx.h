#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace mlp {

// An array in IDX, the file format of MNIST: two zero bytes, a byte for the element type, a byte
// for the number of axes, each axis' extent in four bytes, then the elements. All is big-endian.
class IdxArray {
 public:
  // Reads a file, gzipped or not. Throws std::runtime_error, which names the file, if it is not one
  // whole IDX array.
  static IdxArray Read(const std::filesystem::path& path);

  // At least one axis.
  const std::vector<std::int64_t>& shape() const { return shape_; }
  std::int64_t size() const { return size_; }
  // "60000 x 28 x 28", for messages.
  std::string ShapeText() const;

  // Converts the elements, whatever their type. `out` has size() elements.
  void CopyTo(std::span<float> out) const;
  void CopyTo(std::span<double> out) const;

  bool operator==(const IdxArray&) const = default;

 private:
  std::uint8_t type_code_ = 0;
  std::vector<std::int64_t> shape_;
  std::int64_t size_ = 0;
  std::vector<std::uint8_t> bytes_;
};

}  // namespace mlp
