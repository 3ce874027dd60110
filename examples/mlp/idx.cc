#include "idx.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace mlp {
namespace {

// Calls visit(T{}) for the element type that `code` stands for, if there is one.
template <typename Visit>
void VisitElementType(std::uint8_t code, Visit visit) {
  if (code == 0x08) visit(std::uint8_t{});
  if (code == 0x09) visit(std::int8_t{});
  if (code == 0x0b) visit(std::int16_t{});
  if (code == 0x0c) visit(std::int32_t{});
  if (code == 0x0d) visit(float{});
  if (code == 0x0e) visit(double{});
}

template <typename T>
T LoadBigEndian(const std::uint8_t* source) {
  std::array<std::uint8_t, sizeof(T)> bytes;
  std::copy_n(source, sizeof(T), bytes.begin());
  if constexpr (std::endian::native == std::endian::little) std::ranges::reverse(bytes);
  return std::bit_cast<T>(bytes);
}

template <typename Out>
void Decode(std::uint8_t type_code, const std::uint8_t* bytes, std::span<Out> out) {
  VisitElementType(type_code, [&]<typename T>(T) {
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = static_cast<Out>(LoadBigEndian<T>(bytes + i * sizeof(T)));
    }
  });
}

// A file's contents. zlib unpacks a gzipped file, and passes any other through.
class Source {
 public:
  explicit Source(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), &gzclose) {
    if (!file_) FailOnErrno();
  }

  // The next `count` bytes, or all that are left. Memory grows with what the file really holds,
  // since `count` comes from a header that may be wrong.
  std::vector<std::uint8_t> Read(std::size_t count) {
    constexpr std::size_t kStep = 1 << 20;
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < count) {
      const std::size_t start = bytes.size();
      const std::size_t wanted = std::min(kStep, count - start);
      bytes.resize(start + wanted);
      const std::size_t got = gzfread(&bytes[start], 1, wanted, file_.get());
      CheckStream();
      bytes.resize(start + got);
      if (got < wanted) break;
    }
    return bytes;
  }

  [[noreturn]] void FailAsDamaged(const std::string& cause) const {
    throw std::runtime_error(path_.string() + " " + cause + ". Download or write it again.");
  }

 private:
  void CheckStream() const {
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_ERRNO) FailOnErrno();
    if (code == Z_MEM_ERROR) throw std::bad_alloc();
    if (code == Z_BUF_ERROR) FailAsDamaged("is truncated: its gzip stream ends early");
    if (code != Z_OK) FailAsDamaged("is corrupt: its gzip stream fails its checks");
  }

  [[noreturn]] void FailOnErrno() const {
    const std::string cause = std::generic_category().message(errno);
    throw std::runtime_error("cannot read " + path_.string() + ": " + cause +
                             ". Check the path and its permissions.");
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

IdxArray IdxArray::Read(const std::filesystem::path& path) {
  Source source(path);
  const auto read_header = [&](std::size_t count) {
    std::vector<std::uint8_t> bytes = source.Read(count);
    if (bytes.size() < count) source.FailAsDamaged("is truncated: it has no complete IDX header");
    return bytes;
  };

  IdxArray array;
  const std::vector<std::uint8_t> magic = read_header(4);
  array.type_code_ = magic[2];
  std::int64_t element_size = 0;
  VisitElementType(array.type_code_, [&]<typename T>(T) { element_size = sizeof(T); });
  if (magic[0] != 0 || magic[1] != 0 || element_size == 0 || magic[3] == 0) {
    source.FailAsDamaged(
        "is not an IDX file, plain or gzipped: it does not start with two zero bytes, an element "
        "type and a number of axes");
  }
  for (int axis = 0; axis < magic[3]; ++axis) {
    array.shape_.push_back(LoadBigEndian<std::uint32_t>(read_header(4).data()));
  }

  const std::string claim = "its header describes " + array.ShapeText() + " elements";
  std::int64_t expected = element_size;
  for (const std::int64_t extent : array.shape_) {
    if (__builtin_mul_overflow(expected, extent, &expected)) {
      source.FailAsDamaged("is corrupt: " + claim + ", more than any file holds");
    }
  }
  array.size_ = expected / element_size;
  array.bytes_ = source.Read(expected);
  if (std::ssize(array.bytes_) < expected) {
    source.FailAsDamaged("is truncated: " + claim + ", but only " +
                         std::to_string(std::ssize(array.bytes_) / element_size) + " follow");
  }
  // Reading on to the end also makes zlib verify the checksum.
  if (!source.Read(1).empty()) source.FailAsDamaged("is corrupt: " + claim + ", but more follow");
  return array;
}

std::string IdxArray::ShapeText() const {
  std::string text;
  for (const std::int64_t extent : shape_) {
    text += (text.empty() ? "" : " x ") + std::to_string(extent);
  }
  return text;
}

void IdxArray::CopyTo(std::span<float> out) const {
  Decode(type_code_, bytes_.data(), out.first(size_));
}

void IdxArray::CopyTo(std::span<double> out) const {
  Decode(type_code_, bytes_.data(), out.first(size_));
}

}  // namespace mlp
