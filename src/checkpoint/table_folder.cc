#include "checkpoint/table_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "base/status.h"
#include "checkpoint/errors.h"
#include "checkpoint/safetensors.h"

namespace kvstore::checkpoint {

TableFolder::TableFolder(std::string directory, const std::string& main_name)
    : directory_(std::move(directory)),
      prefix_(main_name + ".tables-"),
      name_(prefix_ + RandomDigits()) {}

TableFolder::~TableFolder() {
  if (!path_.empty()) Guarded([this] { return Remove(path_); }).IgnoreError();
}

absl::StatusOr<StagedFile> TableFolder::AddFile(const std::string& name) {
  if (path_.empty()) {
    if (!CanNameTensor(name_)) {
      return absl::InvalidArgumentError(
          "the export's name is not UTF-8, so it cannot name its tables' folder. Choose another.");
    }
    const std::string path = TemporaryPath(directory_);
    if (mkdir(path.c_str(), 0777) != 0) return FileError(errno, "make the directory", path);
    path_ = path;
  }
  return StagedFile::Create(path_, path_ + "/" + name);
}

absl::Status TableFolder::CommitWith(StagedFile& main_file) {
  if (!path_.empty()) {
    // The main file is synced first, so that little time passes between the two renames.
    KV_RETURN_IF_ERROR(main_file.Sync());
    KV_RETURN_IF_ERROR(SyncDirectory(path_));
    const std::string path = directory_ + "/" + name_;
    if (rename(path_.c_str(), path.c_str()) != 0) return FileError(errno, "write", path);
    path_ = path;
    KV_RETURN_IF_ERROR(SyncDirectory(directory_));
  }
  KV_RETURN_IF_ERROR(main_file.Commit());
  path_.clear();
  KV_RETURN_IF_ERROR(SyncDirectory(directory_));

  KV_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(directory_));
  for (const std::string& name : names) {
    if (IsEarlier(name)) KV_RETURN_IF_ERROR(Remove(directory_ + "/" + name));
  }
  return absl::OkStatus();
}

bool TableFolder::IsEarlier(const std::string& name) const {
  return name != name_ && name.size() == name_.size() && name.starts_with(prefix_) &&
         name.find_first_not_of("0123456789abcdef", prefix_.size()) == std::string::npos &&
         IsRealDirectory(directory_ + "/" + name);
}

// Files that an export would not have written are kept, and the folder with them.
absl::Status TableFolder::Remove(const std::string& path) const {
  const std::string doomed = TemporaryPath(directory_);
  if (rename(path.c_str(), doomed.c_str()) != 0) return FileError(errno, "remove", path);
  KV_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(doomed));
  const std::string inside = doomed + "/";
  for (const std::string& name : names) {
    if (!name.starts_with(kFilePrefix) || !name.ends_with(".safetensors")) continue;
    if (unlink((inside + name).c_str()) != 0) return FileError(errno, "remove", inside + name);
  }
  if (rmdir(doomed.c_str()) == 0) return absl::OkStatus();
  if (errno == ENOTEMPTY && rename(doomed.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return FileError(errno, "remove", doomed);
}

}  // namespace kvstore::checkpoint
