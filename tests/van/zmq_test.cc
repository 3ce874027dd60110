// The zmq van against peers that are not vans, and on TCP's rough edges.

#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <fstream>
#include <thread>

#include "base/unique_fd.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kvstore/error.h"
#include "van/catalog.h"
#include "van/station.h"

namespace kvstore {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Property;
using ::testing::Throws;
using Connection = Van::Connection;

auto ThrowsError(ErrorCode code, const std::string& text) {
  return Throws<Error>(
      AllOf(Property(&Error::code, code), Property(&Error::what, HasSubstr(text))));
}

// ZeroMQ's wire format, by hand, so that tests can break it and know when bytes are out.
std::string Frame(const std::string& bytes, char flags = 0) {
  return std::string{flags, static_cast<char>(bytes.size())} + bytes;
}

std::string Handshake(const std::string& socket_type) {
  std::string greeting("\xff\0\0\0\0\0\0\0\0\x7f\3\0NULL", 16);
  greeting.resize(64);
  const std::string ready("\5READY\13Socket-Type\0\0\0\6", 22);
  return greeting + Frame(ready + socket_type, /*flags=*/4);
}

class TcpSocket {
 public:
  // Bound to a free port on loopback, the way the launcher reserves one.
  static TcpSocket Reserve() {
    TcpSocket result(socket(AF_INET, SOCK_STREAM, 0));
    const int yes = 1;
    setsockopt(result.fd(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    const sockaddr_in any = Loopback(0);
    EXPECT_EQ(bind(result.fd(), reinterpret_cast<const sockaddr*>(&any), sizeof(any)), 0);
    return result;
  }

  static TcpSocket Listen(int backlog = 8) {
    TcpSocket result = Reserve();
    EXPECT_EQ(listen(result.fd(), backlog), 0);
    return result;
  }

  static TcpSocket Connect(const std::string& address) {
    TcpSocket result(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in to = Loopback(std::stoi(address.substr(address.rfind(':') + 1)));
    EXPECT_EQ(connect(result.fd(), reinterpret_cast<const sockaddr*>(&to), sizeof(to)), 0);
    return result;
  }

  TcpSocket Accept() const { return TcpSocket(accept(fd(), nullptr, nullptr)); }

  std::string Address() const {
    sockaddr_in bound = {};
    socklen_t size = sizeof(bound);
    getsockname(fd(), reinterpret_cast<sockaddr*>(&bound), &size);
    return "127.0.0.1:" + std::to_string(ntohs(bound.sin_port));
  }

  void Write(const std::string& bytes) const {
    send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  // Empty once the peer has closed.
  std::string Read() const {
    std::array<char, 4096> bytes;
    const ssize_t size = recv(fd(), bytes.data(), bytes.size(), 0);
    return {bytes.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
  }

  // libzmq takes the peer's next frames for a protocol error until it has sent its own part.
  void ShakeHandsAs(const std::string& socket_type) const {
    const std::string handshake = Handshake(socket_type);
    Write(handshake.substr(0, 64));
    for (std::string seen; seen.find("READY") == std::string::npos;) {
      const std::string more = Read();
      ASSERT_FALSE(more.empty());
      seen += more;
    }
    Write(handshake.substr(64));
  }

  // Returns once libzmq has seen the end and closed its own descriptor.
  void HangUp() const {
    shutdown(fd(), SHUT_WR);
    while (!Read().empty()) {
    }
  }

 private:
  explicit TcpSocket(int fd) : fd_(fd) {}
  int fd() const { return fd_.get(); }

  static sockaddr_in Loopback(int port) {
    return {AF_INET, htons(static_cast<std::uint16_t>(port)), {htonl(INADDR_LOOPBACK)}, {}};
  }

  UniqueFd fd_;
};

class ZmqVanTest : public testing::Test {
 protected:
  std::string AwaitLoss(Connection connection) {
    EXPECT_TRUE(RunUntil({&client}, [&] { return client.lost.contains(connection); }));
    return client.lost[connection];
  }

  TcpSocket DialByHand(const std::string& frames) const {
    TcpSocket peer = TcpSocket::Connect(address);
    peer.ShakeHandsAs("DEALER");
    peer.Write(frames);
    return peer;
  }

  void ExpectServerStillWorks() { Greet(client, client->Connect(address), server); }

  Station server{MakeZmqVan()};
  Station client{MakeZmqVan()};
  std::string address = server->Listen(kAnyPort);
};

TEST_F(ZmqVanTest, ListenNamesTheAddressThatItCannotUse) {
  EXPECT_THAT([&] { client->Listen(address); }, ThrowsError(ErrorCode::kUnavailable, address));
  for (const char* bad : {"127.0.0.1", "127.0.0.1:65536", "127.0.0.1:", ":1", "::1:0", "lo:0"}) {
    EXPECT_THAT([&] { client->Listen(bad); }, ThrowsError(ErrorCode::kInvalidArgument, bad));
  }
}

TEST_F(ZmqVanTest, ListensOnAReservedPort) {
  const TcpSocket reservation = TcpSocket::Reserve();
  EXPECT_THAT(AwaitLoss(client->Connect(reservation.Address())),
              HasSubstr("nothing accepts connections at " + reservation.Address()));
  Station late(MakeZmqVan());
  EXPECT_EQ(late->Listen(reservation.Address()), reservation.Address());
  Greet(client, client->Connect(reservation.Address()), late);
}

TEST_F(ZmqVanTest, SpeaksIpv6) {
  const UniqueFd probe(socket(AF_INET6, SOCK_STREAM, 0));
  const sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  if (bind(probe.get(), reinterpret_cast<const sockaddr*>(&loopback), sizeof(loopback)) != 0) {
    GTEST_SKIP() << "this machine has no IPv6 loopback";
  }
  Station listener(MakeZmqVan());
  const std::string bound = listener->Listen("[::1]:0");
  EXPECT_THAT(bound, testing::StartsWith("[::1]:"));
  Greet(client, client->Connect(bound), listener);
}

TEST_F(ZmqVanTest, ResolvesNames) {
  Greet(client, client->Connect("localhost" + address.substr(address.find(':'))), server);
  // No name server is asked about an empty label.
  EXPECT_THAT(AwaitLoss(client->Connect("no..such:1")), HasSubstr("cannot resolve 'no..such'"));
}

TEST_F(ZmqVanTest, GivesUpOnAConnectOrHandshakeThatNeverCompletes) {
  const TcpSocket mute = TcpSocket::Listen();
  const TcpSocket full = TcpSocket::Listen(/*backlog=*/0);
  const TcpSocket filler = TcpSocket::Connect(full.Address());
  const Connection to_mute = client->Connect(mute.Address());
  const Connection to_full = client->Connect(full.Address());
  EXPECT_THAT(AwaitLoss(to_mute), HasSubstr("does not answer as a kvstore node"));
  EXPECT_THAT(AwaitLoss(to_full), HasSubstr(full.Address()));
}

TEST_F(ZmqVanTest, LosesAListenerThatIsNotZeroMq) {
  const TcpSocket listener = TcpSocket::Listen();
  const Connection connection = client->Connect(listener.Address());
  const TcpSocket peer = listener.Accept();
  peer.Write("SSH-2.0-OpenSSH_9.2\r\n");
  EXPECT_THAT(AwaitLoss(connection), HasSubstr("does not answer as a kvstore node"));
}

// An echo is what a socket hears when TCP has connected it to itself.
TEST_F(ZmqVanTest, LosesAConnectionToItself) {
  const TcpSocket listener = TcpSocket::Listen();
  const Connection connection = client->Connect(listener.Address());
  client->Send(connection, {.header = "mine"});
  const std::jthread echo([peer = listener.Accept()] {
    for (std::string bytes; !(bytes = peer.Read()).empty();) peer.Write(bytes);
  });
  EXPECT_THAT(AwaitLoss(connection), HasSubstr("nothing accepts connections"));
  EXPECT_THAT(client.Headers(), IsEmpty());
  client.van.reset();
}

// Moves the calling thread to a loopback network of its own, where dialers can only get `port`.
bool EnterNetworkWithOnePort(int port) {
  if (unshare(CLONE_NEWNET) != 0) return false;
  const UniqueFd control(socket(AF_INET, SOCK_DGRAM, 0));
  ifreq loopback = {.ifr_ifrn = {"lo"}};
  loopback.ifr_flags = IFF_UP;
  std::ofstream range("/proc/sys/net/ipv4/ip_local_port_range");
  range << port << ' ' << port << std::flush;
  return range.good() && ioctl(control.get(), SIOCSIFFLAGS, &loopback) == 0;
}

TEST(ZmqVan, ARealConnectionToItselfLeavesThePortFree) {
  const std::jthread isolated([] {
    if (!EnterNetworkWithOnePort(40000)) GTEST_SKIP() << "needs the right to make a network";
    Station dialer(MakeZmqVan());
    dialer->Connect("127.0.0.1:40000");
    ASSERT_TRUE(RunUntil({&dialer}, [&] { return !dialer.lost.empty(); }));
    dialer.van.reset();
    EXPECT_NO_THROW(MakeZmqVan()->Listen("127.0.0.1:40000"));
  });
}

TEST_F(ZmqVanTest, DeliversAListenersLastMessagesBeforeItsLoss) {
  const TcpSocket listener = TcpSocket::Listen();
  const Connection connection = client->Connect(listener.Address());
  const TcpSocket peer = listener.Accept();
  peer.ShakeHandsAs("ROUTER");
  for (int i = 0; i < 500; ++i) peer.Write(Frame("Mlast"));
  peer.HangUp();
  EXPECT_THAT(AwaitLoss(connection), HasSubstr("closed the connection or died"));
  EXPECT_EQ(client.Headers(), std::vector<std::string>(500, "last"));
}

TEST_F(ZmqVanTest, LosesAListenerThatSendsAnUnknownFrame) {
  const TcpSocket listener = TcpSocket::Listen();
  const Connection connection = client->Connect(listener.Address());
  const TcpSocket peer = listener.Accept();
  peer.ShakeHandsAs("ROUTER");
  peer.Write(Frame("Mgood") + Frame("?") + Frame("Mbehind"));
  EXPECT_THAT(AwaitLoss(connection), HasSubstr("does not answer as a kvstore node"));
  EXPECT_THAT(client.Headers(), ElementsAre("good"));
}

// All of them get the same descriptor, and the van hears of none until the last has come.
TEST_F(ZmqVanTest, TellsApartPeersThatCameAndWentBetweenTwoPolls) {
  std::string last_words = Frame("H");
  for (int i = 0; i < 300; ++i) last_words += Frame("Mdead");
  DialByHand(last_words).HangUp();
  DialByHand("").HangUp();
  DialByHand(last_words).HangUp();
  const TcpSocket survivor = DialByHand(Frame("H") + Frame("Malive"));

  ASSERT_TRUE(RunUntil({&server},
                       [&] { return server.received.size() == 601 && server.lost.size() >= 2; }));
  Settle({&server});
  for (const auto& [from, message] : server.received) {
    EXPECT_EQ(server.lost.contains(from), message.header == "dead");
  }
  survivor.HangUp();
  EXPECT_TRUE(RunUntil({&server}, [&] { return server.lost.size() == 3; }));
}

TEST_F(ZmqVanTest, DropsAPeerThatSendsAMalformedFrame) {
  const std::string terabyte_frame("\2\0\0\1\0\0\0\0\0", 9);
  const std::string gigabyte_frame("\2\0\0\0\0\x40\0\0\0", 9);
  for (const std::string& bad : {Frame(""), Frame("?"), Frame("H"), Frame("G"), terabyte_frame,
                                 Frame("M", /*flags=*/1) + gigabyte_frame}) {
    server.lost.clear();
    server.received.clear();
    const TcpSocket peer = DialByHand(Frame("H") + Frame("Mgood") + bad + Frame("Mbehind"));
    ASSERT_TRUE(RunUntil({&server}, [&] { return server.lost.size() == 1; }));
    EXPECT_THAT(server.Headers(), ElementsAre("good"));
  }
  ExpectServerStillWorks();
}

TEST_F(ZmqVanTest, RunningOutOfDescriptorsLosesOnlyNewConnections) {
  if (!DescriptorShortage::kPossible) GTEST_SKIP() << "the sanitizer needs descriptors";
  ExpectServerStillWorks();
  for (const std::size_t spare : {0, 1, 2}) {
    const std::size_t open = OpenDescriptors().size();
    {
      const DescriptorShortage shortage(spare);
      EXPECT_THAT(AwaitLoss(client->Connect(address)), HasSubstr("ulimit -n"));
    }
    ASSERT_TRUE(PollUntil({&client}, [&] { return OpenDescriptors().size() == open; }));
  }
  ExpectServerStillWorks();
}

TEST_F(ZmqVanTest, IgnoresStrangers) {
  const TcpSocket browser = TcpSocket::Connect(address);
  browser.Write("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" + std::string(300, 'M'));
  browser.HangUp();
  DialByHand(Frame("Mno hello") + Frame("H") + Frame("Mlate hello")).HangUp();
  ExpectServerStillWorks();
  Settle({&server});
  EXPECT_THAT(server.Headers(), IsEmpty());
  EXPECT_THAT(server.lost, IsEmpty());
}

}  // namespace
}  // namespace kvstore
