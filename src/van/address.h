#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/endpoint.h"

// Parses and resolves the "host:port" addresses of the tcp and zmq vans. The vans call it on their
// own thread, and nodes call it to check an address. It keeps no shared state.
namespace kvstore {

// Reads "host:port", both given, with an IPv6 host in brackets. Throws Error.
Endpoint ParseAddress(const std::string& text);

// Like ParseAddress, but the host must be numeric.
Endpoint ParseListenAddress(const std::string& text);
[[noreturn]] void ThrowCannotListen(const Endpoint& address, int error_number);

bool IsNumeric(const Endpoint& address);
bool IsIpv6(const Endpoint& address);
// Returns false for a host name, even "localhost".
bool IsLoopback(const Endpoint& address);

// Resolves a host name on a thread of its own, so that a slow name server holds up no traffic.
// Destroying it abandons the answer without waiting.
class NameLookup {
 public:
  // Throws Error.
  explicit NameLookup(const std::string& name);

  // A descriptor that becomes readable once there is a result.
  int fd() const;

  // Returns the result of ResolveHost, or nothing while the lookup runs.
  std::optional<absl::StatusOr<std::string>> Result() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvstore
