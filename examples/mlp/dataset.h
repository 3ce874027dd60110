#pragma once

#include <cstdint>
#include <filesystem>

#include "kvstore/ndarray.h"

namespace mlp {

struct Samples {
  // float32[count, width], scaled so that the training images have mean 0 and variance 1.
  kvstore::NDArray images;
  // int64[count]. The distinct training labels, in order, are numbered from 0.
  kvstore::NDArray classes;

  std::int64_t count() const { return classes.size(); }
};

struct Dataset {
  Samples train;
  Samples test;
  // Values per image.
  std::int64_t width = 0;
  std::int64_t num_classes = 0;
};

// Loads the IDX files in `directory`. Throws std::runtime_error, which names the file at fault, if
// they do not make up one data set.
Dataset LoadDataset(const std::filesystem::path& directory);

}  // namespace mlp
