#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace kvstore {

// A host name or address, and a port. An empty host or port 0 is one that was not given.
struct Endpoint {
  std::string host;
  int port = 0;

  // Reads "host", "host:port" or ":port". An IPv6 address needs brackets only before a port.
  static std::optional<Endpoint> Parse(const std::string& text);
  std::string ToString() const;
};

// These three return a numeric address, IPv4 where there is a choice.
absl::StatusOr<std::string> ResolveHost(const std::string& host);
absl::StatusOr<std::string> AddressOfInterface(const std::string& name);
// This machine's address on the route to `peer`. Sends nothing.
absl::StatusOr<std::string> AddressFacing(const Endpoint& peer);

std::string HostName();

}  // namespace kvstore
