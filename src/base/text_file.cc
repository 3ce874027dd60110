#include "base/text_file.h"

#include <cerrno>
#include <fstream>

#include "absl/strings/strip.h"
#include "base/status.h"

namespace kvstore {

absl::StatusOr<std::string> ReadSmallTextFile(const std::string& path) {
  constexpr std::streamsize kLimit = 1 << 16;
  std::string text(kLimit, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file.read(text.data(), kLimit)) return absl::InvalidArgumentError("it is too large");
  if (!file.eof()) return absl::NotFoundError(ErrnoText(errno));
  text.resize(file.gcount());
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

}  // namespace kvstore
