#pragma once

#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "kvstore/error.h"
#include "kvstore/ndarray.h"

#define EXPECT_ERROR(statement, error_code, text)                                       \
  EXPECT_THAT(::kvstore::ErrorOf([&] { statement; }, ::kvstore::ErrorCode::error_code), \
              ::testing::HasSubstr(text))

#define EXPECT_REFUSED(statement, text) EXPECT_ERROR(statement, kInvalidArgument, text)

namespace kvstore {

// The message of the Error that `call` throws, if it has this code.
template <typename Call>
std::string ErrorOf(const Call& call, ErrorCode code) {
  try {
    call();
  } catch (const Error& error) {
    return error.code() == code ? error.what() : "(another code)";
  }
  return "(no error)";
}

inline NDArray Make(Shape shape, const std::vector<double>& values, DType dtype = DType::kFloat32) {
  return NDArray::FromVector(values).AsType(dtype).Reshape(std::move(shape));
}

inline std::vector<double> Values(const NDArray& array) {
  return array.AsType(DType::kFloat64).ToVector<double>();
}

}  // namespace kvstore
