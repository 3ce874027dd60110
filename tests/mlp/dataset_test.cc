#include "dataset.h"

#include <zlib.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "idx.h"

namespace mlp {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

using Bytes = std::vector<std::uint8_t>;

constexpr std::uint8_t kUnsignedByte = 0x08;
constexpr std::uint8_t kFloat = 0x0d;

constexpr const char* kTrainImages = "train-images-idx3-ubyte";
constexpr const char* kTrainLabels = "train-labels-idx1-ubyte";
constexpr const char* kTestImages = "t10k-images-idx3-ubyte";
constexpr const char* kTestLabels = "t10k-labels-idx1-ubyte";

Bytes Idx(const std::vector<std::uint32_t>& shape, const Bytes& body,
          std::uint8_t type = kUnsignedByte) {
  Bytes bytes = {0, 0, type, static_cast<std::uint8_t>(shape.size())};
  for (const std::uint32_t extent : shape) {
    for (const int shift : {24, 16, 8, 0}) bytes.push_back((extent >> shift) & 0xff);
  }
  bytes.insert(bytes.end(), body.begin(), body.end());
  return bytes;
}

// Starts as a valid data set whose training pixels have mean 3 and standard deviation 2.
class DataDirectory : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "idx-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    directory_ = pattern;
    Put(kTrainImages, Idx({3, 1, 2}, {1, 5, 5, 5, 1, 1}));
    Put(kTrainLabels, Idx({3}, {26, 1, 7}));
    Put(kTestImages, Idx({1, 1, 2}, {3, 7}));
    Put(kTestLabels, Idx({1}, {7}));
  }
  void TearDown() override { fs::remove_all(directory_); }

  void Put(const std::string& name, const Bytes& bytes) const {
    std::ofstream(directory_ / name, std::ios::binary) << std::string(bytes.begin(), bytes.end());
  }
  Bytes Get(const std::string& name) const {
    std::ifstream file(directory_ / name, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }
  void Rename(const std::string& from, const std::string& to) const {
    fs::rename(directory_ / from, directory_ / to);
  }
  Bytes Gzipped(const Bytes& bytes) const {
    gzFile file = gzopen((directory_ / "scratch").c_str(), "wb");
    gzfwrite(bytes.data(), 1, bytes.size(), file);
    gzclose(file);
    return Get("scratch");
  }

  std::vector<double> Decoded(const Bytes& bytes) const {
    Put("scratch", bytes);
    const IdxArray array = IdxArray::Read(directory_ / "scratch");
    std::vector<double> values(array.size());
    array.CopyTo(values);
    return values;
  }

  void ExpectTheOriginalData() const {
    const Dataset data = LoadDataset(directory_);
    EXPECT_EQ(data.width, 2);
    EXPECT_EQ(data.num_classes, 3);
    EXPECT_THAT(data.train.images.ToVector<float>(), ElementsAre(-1, 1, 1, 1, -1, -1));
    EXPECT_THAT(data.train.classes.ToVector<std::int64_t>(), ElementsAre(2, 0, 1));
    EXPECT_THAT(data.test.images.ToVector<float>(), ElementsAre(0, 2));
    EXPECT_THAT(data.test.classes.ToVector<std::int64_t>(), ElementsAre(1));
  }

  std::string LoadError() const {
    try {
      LoadDataset(directory_);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "(no error)";
  }

  void ExpectRejected(const std::string& name, const Bytes& bytes, const std::string& cause) const {
    const Bytes original = Get(name);
    Put(name, bytes);
    EXPECT_THAT(LoadError(), AllOf(HasSubstr(name), HasSubstr(cause)));
    Put(name, original);
  }

  fs::path directory_;
};

TEST_F(DataDirectory, ScalesImagesAndNumbersLabelsFromZero) { ExpectTheOriginalData(); }

TEST_F(DataDirectory, DecodesEveryElementType) {
  EXPECT_THAT(Decoded(Idx({2}, {1, 0xff}, 0x08)), ElementsAre(1, 255));
  EXPECT_THAT(Decoded(Idx({2}, {1, 0xff}, 0x09)), ElementsAre(1, -1));
  EXPECT_THAT(Decoded(Idx({2}, {1, 2, 0xff, 0xfe}, 0x0b)), ElementsAre(258, -2));
  EXPECT_THAT(Decoded(Idx({1}, {0x80, 0, 0, 1}, 0x0c)), ElementsAre(-2147483647));
  EXPECT_THAT(Decoded(Idx({1}, {0xbf, 0xc0, 0, 0}, 0x0d)), ElementsAre(-1.5));
  EXPECT_THAT(Decoded(Idx({1}, {0x40, 0x04, 0, 0, 0, 0, 0, 0}, 0x0e)), ElementsAre(2.5));
}

TEST_F(DataDirectory, ReadsAFileOfSeveralMebibytes) {
  Bytes body(2'500'000);
  for (std::size_t i = 0; i < body.size(); ++i) body[i] = i % 251;
  EXPECT_TRUE(Decoded(Gzipped(Idx({2500, 1000}, body))) ==
              std::vector<double>(body.begin(), body.end()));
}

TEST_F(DataDirectory, ContentsDecideWhetherAFileIsGzipped) {
  Put(kTrainImages, Gzipped(Get(kTrainImages)));
  Rename(kTrainLabels, "train-labels-idx1-ubyte.gz");
  ExpectTheOriginalData();
}

TEST_F(DataDirectory, AcceptsCommonNames) {
  using Names = std::array<std::string, 4>;
  Names current = {kTrainImages, kTrainLabels, kTestImages, kTestLabels};
  for (const Names& names : {
           Names{"train-images.idx3-ubyte", "train-labels.idx1-ubyte", "t10k-images.idx3-ubyte",
                 "t10k-labels.idx1-ubyte"},
           Names{"emnist-digits-train-images-idx3-ubyte.gz",
                 "emnist-digits-train-labels-idx1-ubyte", "emnist-digits-test-images-idx3-ubyte",
                 "emnist-digits-test-labels-idx1-ubyte"},
           Names{"Train_Images.IDX", "train_labels", "test-images-idx3-float", "test_labels.gz"},
       }) {
    for (std::size_t i = 0; i < names.size(); ++i) Rename(current[i], names[i]);
    current = names;
    ExpectTheOriginalData();
  }
}

TEST_F(DataDirectory, TakesTheFirstColumnOfQmnistLabelsOnly) {
  const Bytes labels = Idx({1, 8}, {7, 1, 1, 1, 1, 1, 1, 1});
  ExpectRejected(kTestLabels, labels, "one class number for each image");
  Put(kTestLabels, labels);
  for (const char* name : {kTrainImages, kTrainLabels, kTestImages, kTestLabels}) {
    Rename(name, std::string("qmnist-") + name);
  }
  ExpectTheOriginalData();
}

TEST_F(DataDirectory, IgnoresOtherFilesAndIdenticalCopies) {
  Put("train-images-idx3-ubyte.gz", Gzipped(Get(kTrainImages)));
  Put("._train-images-idx3-ubyte", {1});
  Put("train-images-idx3-ubyte.md5", {1});
  Put("train-labels.csv", {1});
  fs::create_directory(directory_ / "train-images");
  ExpectTheOriginalData();
}

TEST_F(DataDirectory, RejectsAmbiguousFiles) {
  Put("test-labels-idx1-ubyte", Idx({1}, {1}));
  EXPECT_THAT(LoadError(),
              AllOf(HasSubstr(kTestLabels), HasSubstr("test-labels-idx1-ubyte differ")));
  Put("emnist-train-images-idx3-ubyte", {});
  EXPECT_THAT(LoadError(), AllOf(HasSubstr("more than one data set"), HasSubstr("emnist-train")));
}

TEST_F(DataDirectory, NamesWhatIsMissing) {
  fs::remove(directory_ / kTestLabels);
  EXPECT_THAT(LoadError(), HasSubstr("no file named like test-labels-idx1-ubyte"));
  fs::create_symlink("nowhere", directory_ / kTestLabels);
  EXPECT_THAT(LoadError(), AllOf(HasSubstr("cannot read"), HasSubstr(kTestLabels)));
  fs::remove_all(directory_);
  EXPECT_THAT(LoadError(), HasSubstr("cannot list " + directory_.string()));
}

TEST_F(DataDirectory, RejectsAFileCutAtAnyByte) {
  for (const Bytes& whole : {Get(kTrainImages), Gzipped(Get(kTrainImages))}) {
    for (auto end = whole.begin(); end != whole.end(); ++end) {
      ExpectRejected(kTrainImages, Bytes(whole.begin(), end), "is truncated");
    }
  }
}

TEST_F(DataDirectory, RejectsCorruptFiles) {
  Bytes bad_checksum = Gzipped(Get(kTrainImages));
  bad_checksum.end()[-8] ^= 1;
  ExpectRejected(kTrainImages, bad_checksum, "gzip stream fails its checks");
  ExpectRejected(kTrainImages, {'<', 'h', 't', 'm', 'l', '>'}, "not an IDX file");
  ExpectRejected(kTrainImages, Idx({1}, {0}, 0x0a), "not an IDX file");
  ExpectRejected(kTrainImages, Idx({}, {0}), "not an IDX file");
  ExpectRejected(kTrainLabels, Idx({3}, {1, 7, 26, 26}), "but more follow");
}

TEST_F(DataDirectory, DoesNotAllocateWhatAHeaderClaims) {
  ExpectRejected(kTrainImages, Idx({0xffffffff, 1000, 1000}, {1, 2}), "but only 2 follow");
  ExpectRejected(kTrainImages, Idx({0xffffffff, 0xffffffff}, {}), "more than any file holds");
  ExpectRejected(kTrainImages, Idx({0xffffffff, 0}, {}), "is empty");
}

TEST_F(DataDirectory, RejectsFilesThatDoNotBelongTogether) {
  ExpectRejected(kTrainImages, Get(kTrainLabels), "swapped");
  ExpectRejected(kTrainLabels, Get(kTrainImages), "not a file of images");
  ExpectRejected(kTrainLabels, Idx({2}, {1, 7}), "holds 2 labels");
  ExpectRejected(kTestImages, Idx({1, 2, 1}, {3, 7}), "images of one size");
  ExpectRejected(kTestLabels, Idx({1}, {8}), "label 8, which no training image has");
}

TEST_F(DataDirectory, RejectsValuesThatCannotBeLearned) {
  ExpectRejected(kTrainLabels, Idx({3}, {7, 7, 7}), "at least two classes");
  ExpectRejected(kTestLabels, Idx({1}, {0x3f, 0xc0, 0, 0}, kFloat), "label 1.5");
  ExpectRejected(kTestImages, Idx({1, 1, 2}, {0, 0, 0, 0, 0x7f, 0xc0, 0, 0}, kFloat), "NaN");
}

}  // namespace
}  // namespace mlp
