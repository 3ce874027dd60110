#pragma once

#include <compare>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/time.h"
#include "protocol/job_map.h"

namespace kvstore {

// Reports of nodes that cannot reach a server. One does not tell whose fault it is, so they are
// gathered for a moment: a node whose network is broken is in most of them.
class UnreachableReports {
 public:
  static constexpr Duration kTimeToGather = std::chrono::milliseconds(400);

  struct Party {
    Role role;
    int slot;

    auto operator<=>(const Party&) const = default;
  };
  struct Case {
    // Those in the most pairs: servers before workers, and newer ones, which hold less, first.
    std::vector<Party> suspects;
    // One that concerns the first of them.
    std::string message;
  };

  // Or takes one back.
  void Add(Party reporter, const proto::Unreachable& report, Instant now);
  // Once it is time, and unless all pairs have lost a party since.
  std::optional<Case> Take(const proto::JobMap& map, Instant now);

 private:
  std::map<std::pair<Party, Party>, std::string> messages_;
  Instant first_;
};

}  // namespace kvstore
