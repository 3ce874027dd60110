#include "script.h"

#include <algorithm>
#include <fstream>
#include <iostream>
#include <stdexcept>

namespace survivor {

using Clock = std::chrono::steady_clock;

Script::Script(std::span<char*> arguments) {
  for (const std::string argument : arguments) {
    const std::size_t equals = argument.find('=');
    if (equals == std::string::npos) throw std::invalid_argument(argument + " is not NAME=VALUE");
    arguments_[argument.substr(0, equals)] = argument.substr(equals + 1);
  }
}

std::string Script::Text(const std::string& name) const {
  const auto found = arguments_.find(name);
  return found == arguments_.end() ? "" : found->second;
}

std::int64_t Script::Number(const std::string& name, std::int64_t otherwise) const {
  return arguments_.contains(name) ? std::stoll(Text(name)) : otherwise;
}

std::vector<std::string> Script::Cues() const {
  if (Clock::now() - start_ > std::chrono::minutes(10)) throw std::runtime_error("never stopped");
  std::ifstream file(Text("cues"));
  std::vector<std::string> cues;
  // A line with no end is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) cues.push_back(line);
  return cues;
}

bool Script::SaysStop() const { return std::ranges::count(Cues(), "stop") > 0; }

void Say(const std::string& line) { std::cout << line + "\n" << std::flush; }

void SayStep(std::int64_t step) {
  static Clock::time_point next;
  if (Clock::now() < next) return;
  next = Clock::now() + std::chrono::milliseconds(10);
  Say("step " + std::to_string(step));
}

void Expect(bool condition, const std::string& what, std::int64_t step) {
  if (!condition) throw std::runtime_error("wrong result: " + what + " at " + std::to_string(step));
}

}  // namespace survivor
