#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

// Network addresses: parsing, name lookup and the choice of a local address. The configuration, the
// vans and listening nodes call it, on any thread. A name lookup blocks.
namespace kvstore {

// A host name or address, and a port. An empty host or port 0 is one that was not given.
struct Endpoint {
  std::string host;
  int port = 0;

  // Reads "host", "host:port" or ":port". An IPv6 address needs brackets only before a port.
  static std::optional<Endpoint> Parse(const std::string& text);
  std::string ToString() const;
};

// These two and AddressFacing return a numeric address, IPv4 where there is a choice.
absl::StatusOr<std::string> ResolveHost(const std::string& host);
absl::StatusOr<std::string> AddressOfInterface(const std::string& name);
// Returns this machine's address on the route to `peer`, without sending anything.
absl::StatusOr<std::string> AddressFacing(const Endpoint& peer);

std::string HostName();

}  // namespace kvstore
