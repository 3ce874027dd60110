#include "van/address.h"

#include <netdb.h>
#include <sys/eventfd.h>

#include <array>
#include <charconv>
#include <mutex>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kvstore/error.h"
#include "van/poller.h"

namespace kvstore {
namespace {

absl::StatusOr<std::string> Resolve(const std::string& name, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  std::array<char, NI_MAXHOST> host;
  int failure = getaddrinfo(name.c_str(), nullptr, &hints, &first);
  if (failure == 0) {
    const addrinfo* chosen = first;
    while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
    if (chosen == nullptr) chosen = first;
    failure = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, host.data(), host.size(), nullptr, 0,
                          NI_NUMERICHOST);
    freeaddrinfo(first);
  }
  if (failure == 0) return std::string(host.data());
  return absl::UnavailableError(
      absl::StrCat("cannot resolve '", name, "': ", gai_strerror(failure),
                   ". Check the host's name, or give its numeric address."));
}

}  // namespace

TcpAddress TcpAddress::Parse(const std::string& text) {
  if (const std::size_t colon = text.rfind(':'); colon != std::string::npos) {
    TcpAddress address = {.host = text.substr(0, colon)};
    const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
    if (bracketed) address.host = address.host.substr(1, address.host.size() - 2);
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, address.port);
    if (error == std::errc() && stop == end && !address.host.empty() &&
        bracketed == address.IsIpv6()) {
      return address;
    }
  }
  throw Error(ErrorCode::kInvalidArgument,
              absl::StrCat("'", text, "' is not an address. Write host:port, such as ",
                           "127.0.0.1:9091 or [::1]:9091."));
}

bool TcpAddress::IsNumeric() const { return Resolve(host, AI_NUMERICHOST).ok(); }

std::string TcpAddress::ToString() const {
  return IsIpv6() ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

struct NameLookup::State {
  UniqueFd done = AdoptOrThrow(eventfd(0, EFD_CLOEXEC), "an event descriptor");
  std::mutex mutex;
  std::optional<absl::StatusOr<std::string>> result;
};

NameLookup::NameLookup(const std::string& name) : state_(std::make_shared<State>()) {
  try {
    std::thread([state = state_, name] {
      absl::StatusOr<std::string> result = Resolve(name, 0);
      const std::lock_guard lock(state->mutex);
      state->result = std::move(result);
      eventfd_write(state->done.get(), 1);
    }).detach();
  } catch (const std::system_error& error) {
    throw Error(ErrorCode::kResourceExhausted,
                absl::StrCat("cannot start a thread to resolve '", name, "': ", error.what(),
                             ". Raise the limit on threads (ulimit -u)."));
  }
}

int NameLookup::fd() const { return state_->done.get(); }

std::optional<absl::StatusOr<std::string>> NameLookup::Result() const {
  const std::lock_guard lock(state_->mutex);
  return state_->result;
}

}  // namespace kvstore
