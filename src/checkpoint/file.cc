#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/errors.h"

namespace kvstore::checkpoint {
namespace {

namespace fs = std::filesystem;

// One fsync of a huge file would keep the caller from reporting progress for minutes.
constexpr std::uint64_t kMaxUnsyncedBytes = std::uint64_t{256} << 20;
// Below this, a system call costs more than a copy.
constexpr std::size_t kSmallBytes = std::size_t{32} << 10;
constexpr std::size_t kMaxGatheredBytes = std::size_t{256} << 10;

std::pair<absl::StatusCode, const char*> CodeAndRemedy(int error_number) {
  switch (error_number) {
    case ENOSPC:
    case EDQUOT:
      return {absl::StatusCode::kResourceExhausted, "Free some space, or use another disk."};
    case EFBIG:
      return {absl::StatusCode::kResourceExhausted,
              "Raise `ulimit -f`, or use a file system that takes larger files."};
    case EMFILE:
    case ENFILE:
      return {absl::StatusCode::kResourceExhausted, "Raise `ulimit -n`."};
    case EACCES:
    case EPERM:
    case EROFS:
      return {absl::StatusCode::kFailedPrecondition,
              "Give this user access to it, or use another path."};
    case ENOENT:
      return {absl::StatusCode::kNotFound, "Check the path."};
    case ENOTDIR:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
      return {absl::StatusCode::kInvalidArgument, "Check the path."};
    default:
      return {absl::StatusCode::kUnavailable, "Check the storage, and try again."};
  }
}

absl::Status WriteFully(const UniqueFd& fd, const std::string& path, std::uint64_t offset,
                        std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError(errno, "write", path);
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FileError(int error_number, const std::string& action, const std::string& path) {
  const auto [code, remedy] = CodeAndRemedy(error_number);
  return {code,
          absl::StrFormat("cannot %s '%s': %s. %s", action, path, ErrnoText(error_number), remedy)};
}

std::string RandomDigits() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

std::string TemporaryPath(const std::string& directory) {
  return absl::StrFormat("%s/kvstore-%s.tmp", directory, RandomDigits());
}

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // Opening a pipe would otherwise wait for its writer.
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd.valid() && errno == ENOENT) return absl::NotFoundError(DescribeMissing(path));
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return FileError(errno, "read", path);
  if (!S_ISREG(info.st_mode)) return Damaged(path, "it is not a regular file");
  return InputFile(path, std::move(fd), info.st_size);
}

absl::Status InputFile::CheckSize(std::uint64_t expected) const {
  if (size_ == expected) return absl::OkStatus();
  return Damaged(path_, absl::StrFormat("it has %d bytes instead of %d", size_, expected));
}

absl::Status InputFile::ReadAt(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError(errno, "read", path_);
    if (count == 0) return Damaged(path_, "it ends too early");
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadStart(std::size_t size) const {
  std::string start(size, '\0');
  KV_RETURN_IF_ERROR(ReadAt(0, std::as_writable_bytes(std::span(start))));
  return start;
}

absl::StatusOr<StagedFile> StagedFile::Create(const std::string& staging,
                                              const std::string& target) {
  std::string temporary = TemporaryPath(staging);
  UniqueFd fd(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return FileError(errno, "write", target);
  return StagedFile(std::move(temporary), target, std::move(fd));
}

bool StagedFile::IsTemporaryName(const std::string& name) {
  return name.starts_with("kvstore-") && name.ends_with(".tmp");
}

StagedFile::~StagedFile() {
  if (!fd_.valid()) return;
  // Close before unlinking, or NFS would keep the open file under another name.
  fd_ = UniqueFd();
  unlink(temporary_.c_str());
}

absl::Status StagedFile::WriteAt(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (offset != gathered_offset_ + gathered_.size() || gathered_.size() >= kMaxGatheredBytes) {
    KV_RETURN_IF_ERROR(Flush());
    gathered_offset_ = offset;
  }
  if (bytes.size() < kSmallBytes) {
    gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
  } else {
    KV_RETURN_IF_ERROR(WriteFully(fd_, target_, offset, bytes));
  }
  unsynced_bytes_ += bytes.size();
  return unsynced_bytes_ >= kMaxUnsyncedBytes ? Sync() : absl::OkStatus();
}

absl::Status StagedFile::Flush() {
  KV_RETURN_IF_ERROR(WriteFully(fd_, target_, gathered_offset_, gathered_));
  gathered_.clear();
  return absl::OkStatus();
}

absl::Status StagedFile::Sync() {
  KV_RETURN_IF_ERROR(Flush());
  unsynced_bytes_ = 0;
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : FileError(errno, "write", target_);
}

absl::Status StagedFile::Commit() {
  KV_RETURN_IF_ERROR(Sync());
  if (rename(temporary_.c_str(), target_.c_str()) != 0) return FileError(errno, "write", target_);
  fd_ = UniqueFd();
  return absl::OkStatus();
}

absl::StatusOr<ScratchFile> ScratchFile::Create(const std::string& directory) {
  std::string path = TemporaryPath(directory);
  UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!fd.valid() || unlink(path.c_str()) != 0) return FileError(errno, "write", path);
  return ScratchFile(std::move(path), std::move(fd));
}

absl::Status ScratchFile::Append(std::span<const std::byte> bytes) {
  return WriteFully(fd_, path_, std::exchange(size_, size_ + bytes.size()), bytes);
}

absl::Status WriteWholeFile(const std::string& staging, const std::string& target,
                            const std::string& contents) {
  KV_ASSIGN_OR_RETURN(StagedFile file, StagedFile::Create(staging, target));
  KV_RETURN_IF_ERROR(file.WriteAt(0, BytesOf(contents)));
  return file.Commit();
}

bool IsAbsent(const std::string& path) {
  const auto is_missed = [&] { return access(path.c_str(), F_OK) != 0 && errno == ENOENT; };
  if (!is_missed()) return false;
  // Opening a directory fetches its attributes, and a change in them drops the remembered misses.
  fs::path above;
  for (const fs::path& name : fs::path(path).parent_path()) {
    above /= name;
    const UniqueFd fd(open(above.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  }
  return is_missed();
}

bool IsRealDirectory(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return FileError(error.value(), "list the directory", path);
  return names;
}

absl::Status SyncDirectory(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL means that the file system cannot sync a directory, as some network ones cannot.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return FileError(errno, "sync the directory", path);
}

absl::Status MakeDirectories(const std::string& path) {
  fs::path parent = ".";
  fs::path directory;
  for (const fs::path& name : fs::path(path)) {
    directory /= name;
    if (access(directory.c_str(), F_OK) != 0) {
      if (mkdir(directory.c_str(), 0777) != 0 && errno != EEXIST) {
        return FileError(errno, "make the directory", directory);
      }
      KV_RETURN_IF_ERROR(SyncDirectory(parent));
    }
    parent = directory;
  }
  return absl::OkStatus();
}

}  // namespace kvstore::checkpoint
