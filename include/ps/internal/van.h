#pragma once

#include <string>

#include "kvstore/export.h"

namespace ps {

struct KVSTORE_API Node {
  enum Role { SERVER, WORKER, SCHEDULER };

  // "role=worker, id=9, ip=10.0.0.7, port=40211, is_recovery=0", and "W[9]".
  std::string DebugString() const;
  std::string ShortDebugString() const;

  Role role = WORKER;
  int id = 0;
  // The address at which the node takes requests.
  std::string hostname;
  int port = 0;
  bool is_recovery = false;
};

// Only for asking who this node is: messages go through apps.
class KVSTORE_API Van {
 public:
  // May be called once Start has returned.
  const Node& my_node() const;
};

}  // namespace ps
