#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace survivor {

// What the test asks of this process: its NAME=VALUE arguments, and the lines that it appends to
// the file `cues` while the job runs.
class Script {
 public:
  explicit Script(std::span<char*> arguments);

  // Empty if it was not given.
  std::string Text(const std::string& name) const;
  std::int64_t Number(const std::string& name, std::int64_t otherwise) const;

  // Throws after ten minutes, in case the test has died.
  std::vector<std::string> Cues() const;
  bool SaysStop() const;

 private:
  std::map<std::string, std::string> arguments_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

void Say(const std::string& line);
// Says "step N", at most every few milliseconds.
void SayStep(std::int64_t step);
void Expect(bool condition, const std::string& what, std::int64_t step);

}  // namespace survivor
