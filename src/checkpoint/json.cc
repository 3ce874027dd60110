#include "checkpoint/json.h"

#include <limits>

#include "absl/strings/escaping.h"

namespace kvstore::checkpoint {

std::uint64_t AsUnsigned(const Json& value) {
  Require(value.is_number_unsigned(), "a count is not a whole number of 0 or more");
  return value.get<std::uint64_t>();
}

std::int64_t AsCount(const Json& value) {
  const std::uint64_t count = AsUnsigned(value);
  Require(count <= std::numeric_limits<std::int64_t>::max(), "a count is too large");
  return static_cast<std::int64_t>(count);
}

const Json::array_t& AsArray(const Json& value) {
  Require(value.is_array(), "a list is something else");
  return value.get_ref<const Json::array_t&>();
}

Shape AsShape(const Json& value) {
  Shape shape;
  for (const Json& extent : AsArray(value)) shape.push_back(AsCount(extent));
  return shape;
}

Json FromBytes(const std::string& bytes) { return absl::CEscape(bytes); }

std::string AsBytes(const Json& value) {
  std::string bytes;
  Require(absl::CUnescape(value.get<std::string>(), &bytes), "a name has a bad escape");
  return bytes;
}

}  // namespace kvstore::checkpoint
