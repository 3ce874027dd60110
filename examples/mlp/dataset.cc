#include "dataset.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "data_files.h"
#include "kvstore/ops.h"

namespace mlp {
namespace {

using kvstore::NDArray;

template <typename... Parts>
[[noreturn]] void Reject(const DataFile& file, const Parts&... parts) {
  std::ostringstream message;
  message.precision(10);
  ((message << file.path.string() << ' ') << ... << parts);
  throw std::runtime_error(message.str());
}

std::int64_t Count(const DataFile& file) { return file.array.shape().front(); }

// QMNIST follows each class number with seven facts about the image's origin.
std::int64_t ValuesPerLabel(const DataFile& labels) {
  const bool qmnist = labels.path.filename().string().starts_with("qmnist");
  return qmnist && labels.array.shape() == std::vector<std::int64_t>{Count(labels), 8} ? 8 : 1;
}

void CheckPair(const DataFile& images, const DataFile& labels) {
  for (const DataFile* file : {&images, &labels}) {
    if (file->array.size() == 0) {
      Reject(*file, "is empty: its shape is ", file->array.ShapeText(), ". Give it some samples.");
    }
  }
  if (images.array.shape().size() == 1) {
    Reject(images, "holds a list of ", Count(images),
           " numbers, not images. Check that it was not ", "swapped with ",
           labels.path.filename().string(), ".");
  }
  if (labels.array.size() != Count(labels) * ValuesPerLabel(labels)) {
    Reject(labels, "has the shape ", labels.array.ShapeText(), ". Give one class number for each ",
           "image, and check that this is not a file of images.");
  }
  if (Count(labels) != Count(images)) {
    Reject(labels, "holds ", Count(labels), " labels, but ", images.path.filename().string(),
           " holds ", Count(images), " images. Use files that belong together.");
  }
}

void CheckSameImageShape(const DataFile& train, const DataFile& test) {
  const std::vector<std::int64_t>& a = train.array.shape();
  const std::vector<std::int64_t>& b = test.array.shape();
  if (!std::equal(a.begin() + 1, a.end(), b.begin() + 1, b.end())) {
    Reject(test, "has the shape ", test.array.ShapeText(), ", but ", train.path.filename().string(),
           " has ", train.array.ShapeText(), ". Use images of one size.");
  }
}

NDArray DecodeImages(const DataFile& file) {
  NDArray images = NDArray::Empty({Count(file), file.array.size() / Count(file)});
  file.array.CopyTo(images.Write<float>());
  if (!std::isfinite(kvstore::Sum(images))) {
    Reject(file, "holds a NaN, or a value too large for float32. Replace such values.");
  }
  return images;
}

std::vector<double> DecodeLabels(const DataFile& file) {
  std::vector<double> values(file.array.size());
  file.array.CopyTo(values);
  const std::int64_t stride = ValuesPerLabel(file);
  std::vector<double> labels;
  for (std::size_t i = 0; i < values.size(); i += stride) {
    const double label = values[i];
    if (!std::isfinite(label) || label != std::trunc(label)) {
      Reject(file, "holds the label ", label, ". Number the classes with integers.");
    }
    labels.push_back(label);
  }
  return labels;
}

std::vector<double> DistinctLabels(const DataFile& file) {
  const std::vector<double> labels = DecodeLabels(file);
  const std::set<double> distinct(labels.begin(), labels.end());
  if (distinct.size() < 2) {
    Reject(file, "holds only the label ", labels.front(), ". Give at least two classes.");
  }
  return {distinct.begin(), distinct.end()};
}

// Each label's position in `known`, which is sorted.
NDArray DecodeClasses(const DataFile& file, const std::vector<double>& known) {
  std::vector<std::int64_t> classes;
  for (const double label : DecodeLabels(file)) {
    const auto found = std::ranges::lower_bound(known, label);
    if (found == known.end() || *found != label) {
      Reject(file, "holds the label ", label, ", which no training image has. Use training and ",
             "test labels of one data set.");
    }
    classes.push_back(found - known.begin());
  }
  return NDArray::FromVector(classes);
}

// With this, one learning rate suits bytes, 16-bit values and floats alike.
void Standardize(NDArray& train, NDArray& test) {
  const auto count = static_cast<double>(train.size());
  const double mean = kvstore::Sum(train) / count;
  train -= mean;
  test -= mean;
  if (const double deviation = kvstore::Norm(train) / std::sqrt(count); deviation > 0) {
    train /= deviation;
    test /= deviation;
  }
}

}  // namespace

Dataset LoadDataset(const std::filesystem::path& directory) {
  const DataFiles files = ReadDataFiles(directory);
  CheckPair(files.train_images, files.train_labels);
  CheckPair(files.test_images, files.test_labels);
  CheckSameImageShape(files.train_images, files.test_images);

  const std::vector<double> known = DistinctLabels(files.train_labels);
  Dataset data;
  data.num_classes = std::ssize(known);
  data.train.classes = DecodeClasses(files.train_labels, known);
  data.test.classes = DecodeClasses(files.test_labels, known);
  data.train.images = DecodeImages(files.train_images);
  data.test.images = DecodeImages(files.test_images);
  data.width = data.train.images.shape().back();
  Standardize(data.train.images, data.test.images);
  return data;
}

}  // namespace mlp
