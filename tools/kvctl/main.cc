// kvctl: the operator's tool.

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "commands.h"

namespace kvctl {
namespace {

using Words = std::vector<std::string>;

struct Command {
  Words name;
  Words operands;
  std::string summary;
  absl::Status (*run)(Operands);

  std::string Synopsis() const {
    return "kvctl " + absl::StrJoin(name, " ") + " " + absl::StrJoin(operands, " ");
  }
};

const std::vector<Command> kCommands = {
    {{"checkpoint", "list"},
     {"PATH"},
     "Shows a checkpoint's keys, optimizers, steps and sizes.",
     ListCheckpoint},
    {{"checkpoint", "verify"},
     {"PATH"},
     "Checks every byte of a checkpoint against its checksums.",
     VerifyCheckpoint},
    {{"checkpoint", "export"},
     {"PATH", "OUT.safetensors"},
     "Writes a checkpoint's values as one plain safetensors file.",
     ExportCheckpoint},
    {{"drain"},
     {"JOB_FILE", "RANK"},
     "Moves a server's shards to the others, and waits until it has left.",
     DrainServer},
};

constexpr int kFailed = 1;
constexpr int kMisused = 2;

std::string Usage() {
  std::string usage = "Usage:\n";
  for (const Command& command : kCommands) {
    absl::StrAppendFormat(&usage, "  %s\n      %s\n", command.Synopsis(), command.summary);
  }
  return usage + "  kvctl --help | --version";
}

int Fail(int exit_status, const std::string& message) {
  std::cerr << "kvctl: " + message + "\n";
  return exit_status;
}

int Run(const Command& command, Operands operands) {
  for (const std::string& operand : operands) {
    if (operand.starts_with('-')) {
      return Fail(kMisused, "unknown option '" + operand + "'. Usage: " + command.Synopsis());
    }
  }
  if (operands.size() != command.operands.size()) {
    return Fail(kMisused, "wrong number of arguments. Usage: " + command.Synopsis());
  }
  const absl::Status status = command.run(operands);
  if (!status.ok()) return Fail(kFailed, std::string(status.message()));
  if (!std::cout.flush()) return Fail(kFailed, "cannot write the output. Check where it goes.");
  return 0;
}

int Main(const Words& words) {
  const auto has = [&](const char* word) { return std::ranges::find(words, word) != words.end(); };
  if (has("--help") || has("-h")) {
    std::cout << Usage() << '\n';
    return 0;
  }
  if (has("--version")) {
    std::cout << "kvctl version " KVSTORE_VERSION "\n";
    return 0;
  }
  for (const Command& command : kCommands) {
    if (std::ranges::mismatch(command.name, words).in1 == command.name.end()) {
      return Run(command, Operands(words).subspan(command.name.size()));
    }
  }
  if (words.empty()) return Fail(kMisused, "give a command.\n" + Usage());
  return Fail(kMisused, "unknown command '" + absl::StrJoin(words, " ") + "'.\n" + Usage());
}

}  // namespace
}  // namespace kvctl

int main(int argc, char** argv) { return kvctl::Main({argv + std::min(argc, 1), argv + argc}); }
