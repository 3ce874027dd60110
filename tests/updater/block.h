#pragma once

#include <gmock/gmock.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "kvstore/ndarray.h"
#include "ndarray/access.h"
#include "updater/catalog.h"
#include "updater/parameter.h"

namespace kvstore {

inline std::shared_ptr<const Rule> Bind(const std::string& name, const Options& options = {},
                                        const Registry& registry = {}) {
  return ValueOrThrow(UpdaterCatalog(registry).Bind(name, options));
}

inline NDArray Array(const std::vector<double>& values, DType dtype = DType::kFloat32) {
  return NDArray::FromVector(values).AsType(dtype);
}

inline std::vector<std::byte> BitsOf(const NDArray& array) {
  const Buffer bytes = ArrayAccess::Bytes(array);
  return {bytes.data, bytes.data + bytes.size};
}

// A Parameter of the key "w", which takes and gives arrays.
class Block {
 public:
  explicit Block(const NDArray& initial, std::int64_t offset = 0)
      : shape_(initial.shape()),
        dtype_(initial.dtype()),
        offset_(offset),
        parameter_(dtype_, initial.size(), ArrayAccess::Bytes(initial).data, pool_) {}

  absl::Status TryUpdate(const Rule& rule, const std::vector<NDArray>& pushes) {
    std::vector<const std::byte*> gradients;
    gradients.reserve(pushes.size());
    for (const NDArray& push : pushes) gradients.push_back(ArrayAccess::Bytes(push).data);
    return parameter_.Update(rule, {.key = "w", .key_shape = shape_, .offset = offset_}, gradients);
  }
  Block& Update(const Rule& rule, const std::vector<NDArray>& pushes) {
    ThrowIfError(TryUpdate(rule, pushes));
    return *this;
  }

  const Buffer& buffer() const { return parameter_.value(); }
  NDArray Value() const { return NDArray::Wrap(buffer().data, shape_, dtype_).Copy(); }
  std::vector<double> Numbers() const { return Value().AsType(DType::kFloat64).ToVector<double>(); }

 private:
  Shape shape_;
  DType dtype_;
  std::int64_t offset_;
  BufferPool pool_;
  Parameter parameter_;
};

inline void ExpectFailure(const absl::Status& status, absl::StatusCode code,
                          const std::vector<std::string>& fragments) {
  EXPECT_EQ(status.code(), code) << status;
  for (const std::string& fragment : fragments) {
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr(fragment));
  }
}

}  // namespace kvstore
