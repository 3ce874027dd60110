#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace kvstore {

struct TcpAddress {
  // Reads "host:port", with an IPv6 host in brackets. Throws Error.
  static TcpAddress Parse(const std::string& text);

  bool IsNumeric() const;
  bool IsIpv6() const { return host.find(':') != std::string::npos; }
  std::string ToString() const;

  std::string host;  // Without brackets.
  std::uint16_t port = 0;
};

// Resolves a host name on a thread of its own, so that a slow name server holds up no traffic.
// Destroying it abandons the answer without waiting.
class NameLookup {
 public:
  // Throws Error.
  explicit NameLookup(const std::string& name);

  // Readable once there is a result.
  int fd() const;

  // The numeric host, IPv4 if the name has both kinds.
  std::optional<absl::StatusOr<std::string>> Result() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvstore
