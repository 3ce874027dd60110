#include "base/endpoint.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/unique_fd.h"

namespace kvstore {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> Lookup(const Endpoint& endpoint) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(),
                                    &hints, &found)) {
    return absl::UnavailableError(
        absl::StrFormat("cannot resolve '%s' (%s)", endpoint.host, gai_strerror(error)));
  }
  return AddressList(found, freeaddrinfo);
}

const addrinfo& Preferred(const AddressList& list) {
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return *entry;
  }
  return *list;
}

std::string NumericHost(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

}  // namespace

std::optional<Endpoint> Endpoint::Parse(const std::string& text) {
  Endpoint endpoint{.host = text};
  const std::size_t colon = text.rfind(':');
  if (colon != std::string::npos && (colon == text.find(':') || text[colon - 1] == ']')) {
    endpoint.host.resize(colon);
    if (!absl::SimpleAtoi(text.substr(colon + 1), &endpoint.port) || endpoint.port < 0 ||
        endpoint.port > 65535) {
      return std::nullopt;
    }
  }
  if (endpoint.host.starts_with('[') && endpoint.host.ends_with(']')) {
    endpoint.host = endpoint.host.substr(1, endpoint.host.size() - 2);
  }
  if (endpoint.host.find_first_of("[]/ \t\"',;") != std::string::npos) return std::nullopt;
  return endpoint;
}

std::string Endpoint::ToString() const {
  return host.find(':') == std::string::npos ? absl::StrFormat("%s:%d", host, port)
                                             : absl::StrFormat("[%s]:%d", host, port);
}

absl::StatusOr<std::string> ResolveHost(const std::string& host) {
  KV_ASSIGN_OR_RETURN(const AddressList list, Lookup({.host = host}));
  return NumericHost(Preferred(list).ai_addr);
}

absl::StatusOr<std::string> AddressOfInterface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return absl::UnavailableError("cannot list network interfaces: " + ErrnoText(errno));
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  std::set<std::string> known;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      if (name == entry->ifa_name) return NumericHost(entry->ifa_addr);
      known.insert(entry->ifa_name);
    }
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("this machine has no interface '%s' with an address. Use one of: %s.", name,
                      absl::StrJoin(known, ", ")));
}

absl::StatusOr<std::string> AddressFacing(const Endpoint& peer) {
  KV_ASSIGN_OR_RETURN(const AddressList list, Lookup(peer));
  const addrinfo& target = Preferred(list);
  // Connecting a datagram socket only chooses its route.
  const UniqueFd probe(socket(target.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (!probe.valid() || connect(probe.get(), target.ai_addr, target.ai_addrlen) != 0 ||
      getsockname(probe.get(), local, &size) != 0) {
    return absl::UnavailableError(
        absl::StrFormat("no route to %s (%s)", peer.host, ErrnoText(errno)));
  }
  return NumericHost(local);
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace kvstore
