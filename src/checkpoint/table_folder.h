#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/file.h"

namespace kvstore::checkpoint {

// The folder of an export's large tables, beside its main file. Each export has a new one, so that
// one rename, of the file that names it, replaces the whole export. It has a temporary name
// whenever it is not whole, and is removed unless it is committed. ExportCheckpoint owns it, on one
// thread.
class TableFolder {
 public:
  TableFolder(std::string directory, const std::string& main_name);
  TableFolder(const TableFolder&) = delete;
  TableFolder& operator=(const TableFolder&) = delete;
  ~TableFolder();

  const std::string& name() const { return name_; }

  // Creates the folder if need be. `name` must start with kFilePrefix.
  absl::StatusOr<StagedFile> AddFile(const std::string& name);
  // Commits the folder and the main file durably, and removes earlier exports' folders.
  absl::Status CommitWith(StagedFile& main_file);

  static constexpr const char* kFilePrefix = "table";

 private:
  bool IsEarlier(const std::string& name) const;
  absl::Status Remove(const std::string& path) const;

  const std::string directory_;
  const std::string prefix_;
  const std::string name_;
  // Empty before the folder is made, and once it is committed.
  std::string path_;
};

}  // namespace kvstore::checkpoint
