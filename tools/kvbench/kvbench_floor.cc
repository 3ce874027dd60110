// What this machine can do with no library in the way: copy memory, and talk TCP over loopback.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <future>
#include <numeric>
#include <span>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <vector>

#include "benchmark.h"
#include "exit_status.h"

namespace kvbench {
namespace {

using Words = std::vector<std::uint64_t>;

// Source and target together are larger than any cache.
constexpr std::size_t kCopiedWords = (512 << 20) / sizeof(std::uint64_t);
constexpr std::size_t kStreamedWords = kCopiedWords / 4;
constexpr std::size_t kBytesInACall = 1 << 20;
constexpr int kRoundTrips = 2000;

std::int64_t Checked(std::int64_t result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int UsableCores() {
  cpu_set_t cores;
  Checked(sched_getaffinity(0, sizeof(cores), &cores), "sched_getaffinity");
  return CPU_COUNT(&cores);
}

class Socket {
 public:
  Socket() : Socket(socket(AF_INET, SOCK_STREAM, 0)) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(descriptor_); }

  // Connects this socket over loopback, and returns the other end.
  Socket ConnectToNewPeer() const {
    const Socket listener;
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* name = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    Checked(bind(listener.descriptor_, name, size), "bind");
    Checked(listen(listener.descriptor_, 1), "listen");
    Checked(getsockname(listener.descriptor_, name, &size), "getsockname");
    Checked(connect(descriptor_, name, size), "connect");
    return Socket(accept(listener.descriptor_, nullptr, nullptr));
  }

  void Send(std::span<const std::uint64_t> words) const {
    for (auto rest = std::as_bytes(words); !rest.empty();) {
      const std::size_t size = std::min(rest.size(), kBytesInACall);
      rest = rest.subspan(Checked(send(descriptor_, rest.data(), size, MSG_NOSIGNAL), "send"));
    }
  }

  void Receive(std::span<std::uint64_t> words, bool poll = false) const {
    for (auto rest = std::as_writable_bytes(words); !rest.empty();) {
      const ssize_t size = recv(descriptor_, rest.data(), rest.size(), poll ? MSG_DONTWAIT : 0);
      if (size == 0) throw std::runtime_error("the connection closed early");
      if (poll && size < 0 && errno == EAGAIN) {
        std::this_thread::yield();  // Both ends may share a core.
      } else {
        rest = rest.subspan(Checked(size, "recv"));
      }
    }
  }

 private:
  explicit Socket(int descriptor) : descriptor_(static_cast<int>(Checked(descriptor, "socket"))) {
    const int on = 1;
    Checked(setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "setsockopt");
  }

  const int descriptor_;
};

// Gigabytes a second, for each time that `move` fills `target` from `source`.
template <typename Move>
std::vector<double> Rates(std::span<const std::uint64_t> source, std::span<std::uint64_t> target,
                          const Move& move) {
  std::vector<double> rates(StepCounts::For({.default_steps = 5}).timed);
  for (double& rate : rates) {
    std::ranges::fill(target, 0);
    rate = static_cast<double>(source.size_bytes()) / MillisecondsOf(move) / 1e6;
    if (!std::ranges::equal(source, target)) throw std::runtime_error("a copy is wrong");
  }
  return rates;
}

std::vector<double> CopyRates(const Words& source, Words& target, std::size_t threads) {
  return Rates(source, target, [&] {
    std::vector<std::jthread> copiers;
    for (std::size_t i = 0; i < threads; ++i) {
      const std::size_t begin = source.size() * i / threads;
      const std::size_t end = source.size() * (i + 1) / threads;
      copiers.emplace_back(
          [&, begin, end] { std::copy_n(&source[begin], end - begin, &target[begin]); });
    }
  });
}

std::vector<double> StreamRates(std::span<const std::uint64_t> source,
                                std::span<std::uint64_t> target) {
  const Socket near;
  const Socket far = near.ConnectToNewPeer();
  return Rates(source, target, [&] {
    auto received = std::async(std::launch::async, [&] { far.Receive(target); });
    near.Send(source);
    received.get();
  });
}

std::vector<double> RoundTripMicroseconds(bool poll) {
  const Socket near;
  const Socket far = near.ConnectToNewPeer();
  auto echoed = std::async(std::launch::async, [&] {
    Words word(1);
    for (int trip = 0; trip < kRoundTrips; ++trip) {
      far.Receive(word, poll);
      far.Send(word);
    }
  });
  std::vector<double> times(kRoundTrips);
  Words word(1);
  for (double& time : times) {
    time = 1000 * MillisecondsOf([&] {
             near.Send(word);
             near.Receive(word, poll);
           });
  }
  echoed.get();
  return times;
}

void Measure() {
  Words source(kCopiedWords);
  Words target(kCopiedWords);
  std::iota(source.begin(), source.end(), 1);
  Report("copy", {{"one_thread_gb_s", CopyRates(source, target, 1)},
                  {"all_cores_gb_s", CopyRates(source, target, UsableCores())}});
  Report("tcp", {{"stream_gb_s", StreamRates(std::span(source).first(kStreamedWords),
                                             std::span(target).first(kStreamedWords))},
                 {"sleeping_round_trip_us", RoundTripMicroseconds(/*poll=*/false)},
                 {"polling_round_trip_us", RoundTripMicroseconds(/*poll=*/true)}});
}

}  // namespace
}  // namespace kvbench

int main(int argc, char** argv) {
  return kvbench::ExitStatusOf("kvbench_floor", [&] {
    kvbench::ParseCommandLine(argc, argv, "measures memory bandwidth, and TCP over loopback");
    kvbench::Measure();
  });
}
