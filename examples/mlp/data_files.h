#pragma once

#include <filesystem>

#include "idx.h"

namespace mlp {

struct DataFile {
  std::filesystem::path path;
  IdxArray array;
};

struct DataFiles {
  DataFile train_images;
  DataFile train_labels;
  DataFile test_images;
  DataFile test_labels;
};

// Finds and reads a data set's four files, which have names such as train-images-idx3-ubyte.gz,
// t10k-labels.idx1-ubyte or emnist-digits-test-images-idx3-ubyte. Other files are ignored. Throws
// std::runtime_error if one is missing or damaged, or if the choice is ambiguous.
DataFiles ReadDataFiles(const std::filesystem::path& directory);

}  // namespace mlp
