// The shm van against a peer that writes the shared memory by hand.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "van/catalog.h"
#include "van/shm_mapping.h"
#include "van/shm_socket.h"
#include "van/shm_stream.h"
#include "van/station.h"

namespace kvstore {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Connection = Van::Connection;

struct RawPeer {
  explicit RawPeer(const std::string& name) : socket(ShmSocket::Connect(name)) {
    socket->SendFile(file.get());
  }

  void Write(const ShmLayout& layout, std::size_t size) {
    std::memcpy(writer.Begin(), &layout, sizeof(layout));
    writer.Commit(size);
  }

  std::shared_ptr<ShmSocket> socket;
  UniqueFd file = ShmSegment::CreateFile();
  ShmSegment segment = ShmSegment::Map(file.get());
  RingWriter writer{segment.to_listener, [this] { socket->WakePeer(); }};
};

class ShmVanTest : public testing::Test {
 protected:
  // A peer sends one good message, and then does `harm`.
  void ExpectDropped(const std::function<void(RawPeer&)>& harm, const char* why = "malformed") {
    server.received.clear();
    RawPeer peer(name);
    peer.Write({}, kRingAlignment);
    ASSERT_TRUE(RunUntil({&server}, [&] { return server.received.size() == 1; }));
    const Connection connection = server.received[0].from;
    harm(peer);
    ASSERT_TRUE(RunUntil({&server}, [&] { return server.lost.contains(connection); }));
    EXPECT_THAT(server.lost[connection], HasSubstr(why));
    EXPECT_EQ(server.received.size(), 1);
    EXPECT_TRUE(PollUntil({&server}, [&] { return !peer.socket->Drain(); }));
  }

  void ExpectServerStillWorks() { Greet(client, client->Connect(name), server); }

  Station server{MakeShmVan()};
  Station client{MakeShmVan()};
  std::string name = server->Listen("");
};

TEST_F(ShmVanTest, LendsAlignedBodiesStraightFromTheRing) {
  RawPeer peer(name);
  peer.Write({.header_size = 3, .body_size = 1}, 2 * kRingAlignment);
  ASSERT_TRUE(RunUntil({&server}, [&] { return server.received.size() == 1; }));
  const Buffer& body = server.received[0].message.body;
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(body.data) % 64, 0);
  peer.segment.to_listener.data[kRingAlignment] = std::byte{42};
  EXPECT_EQ(*body.data, std::byte{42});
}

TEST_F(ShmVanTest, AnEmptyRingStartsAgainAtTheFront) {
  const Connection connection = client->Connect(name);
  std::vector<std::byte*> places;
  server.on_message = [&](Connection, const Message& message) {
    places.push_back(message.body.data);
  };
  for (std::size_t i = 1; i <= 3; ++i) {
    client->Send(connection, {.body = Pattern(1000)});
    ASSERT_TRUE(RunUntil({&server}, [&] { return places.size() == i; }));
  }
  EXPECT_THAT(places, testing::Each(places[0]));
}

TEST_F(ShmVanTest, RingsTheDoorbellOnlyForASleeper) {
  RawPeer peer(name);
  peer.Write({}, kRingAlignment);
  ASSERT_TRUE(RunUntil({&server}, [&] { return server.received.size() == 1; }));
  const auto rings_for_two_messages = [&] {
    for (int i = 0; i < 2; ++i) server->Send(server.received[0].from, {});
    char rings[8];
    return std::max<ssize_t>(recv(peer.socket->fd(), rings, sizeof(rings), 0), 0);
  };
  EXPECT_EQ(rings_for_two_messages(), 0);
  peer.segment.to_dialer.control->reader_sleeps = 1;
  EXPECT_EQ(rings_for_two_messages(), 1);
}

TEST_F(ShmVanTest, DeliversWhatWasWrittenBeforeThePeerWentEvenIfNotYetAccepted) {
  const Connection connection = client->Connect(name);
  for (int i = 0; i < 1000; ++i) client->Send(connection, {.header = "last"});
  client->Send(connection, {.header = "cut short", .body = Pattern(2 * kRingBytes)});
  client.van.reset();
  ASSERT_TRUE(RunUntil({&server}, [&] { return !server.lost.empty(); }));
  EXPECT_EQ(server.Headers(), std::vector<std::string>(1000, "last"));
}

TEST_F(ShmVanTest, DropsAPeerWhoseSizesAreImpossible) {
  for (const ShmLayout layout :
       {ShmLayout{.header_size = Message::kMaxHeaderBytes + 1}, ShmLayout{.header_size = ~0ULL},
        ShmLayout{.body_size = ~0ULL}, ShmLayout{.header_size = 100}, ShmLayout{.body_size = 1}}) {
    ExpectDropped([&](RawPeer& peer) { peer.Write(layout, kRingAlignment); });
  }
  ExpectServerStillWorks();
}

TEST_F(ShmVanTest, DropsAPeerWhosePositionsAreImpossible) {
  for (const std::uint64_t written : {0UL, 65UL, kRingBytes + 128, ~0UL - 63}) {
    ExpectDropped([&](RawPeer& peer) { peer.segment.to_listener.control->written = written; });
  }
  for (const std::uint64_t restart : {65UL, 128UL, kRingBytes}) {
    ExpectDropped([&](RawPeer& peer) {
      peer.segment.to_listener.control->restart = restart;
      peer.segment.to_listener.control->written = 128;
    });
  }
  ExpectServerStillWorks();
}

// Allocating the claimed size would fail, and cost the connection for another reason.
TEST_F(ShmVanTest, AllocatesForWhatArrivesNotForWhatIsClaimed) {
  RawPeer peer(name);
  peer.Write({.body_size = std::uint64_t{1} << 60}, kRingBytes);
  ASSERT_TRUE(RunUntil({&server},
                       [&] { return peer.writer.Room() == kRingBytes || !server.lost.empty(); }));
  peer.socket->Close();
  ASSERT_TRUE(RunUntil({&server}, [&] { return !server.lost.empty(); }));
  EXPECT_THAT(server.lost.begin()->second, HasSubstr("closed the connection"));
  EXPECT_THAT(server.Headers(), IsEmpty());
}

TEST_F(ShmVanTest, WritesNothingForAPeerThatReleasesWhatWasNeverSent) {
  RawPeer peer(name);
  peer.Write({}, kRingAlignment);
  ASSERT_TRUE(RunUntil({&server}, [&] { return server.received.size() == 1; }));
  peer.segment.to_dialer.control->released = 10 * kRingBytes;
  server->Send(server.received[0].from, {.body = Pattern(3 * kRingBytes)});
  Settle({&server});
  EXPECT_EQ(peer.segment.to_dialer.control->written, 0);
}

class Lending : public ShmVanTest {
 protected:
  Buffer Shared(std::size_t size, std::size_t seed = 0) { return pool.CopyOf(Pattern(size, seed)); }

  const std::shared_ptr<SharedArena> arena = SharedArena::Make();
  BufferPool pool{arena};
  Station lender{MakeLendingShmVan(arena)};
  const Connection connection = lender->Connect(name);
};

TEST_F(Lending, ThePeerReadsABodyInPlaceAndTheSenderHoldsItThatLong) {
  const Buffer body = Shared(kMiB);
  // Together more than the ring holds.
  for (int i = 0; i < 5; ++i) lender->Send(connection, {.body = body});
  ASSERT_TRUE(RunUntil({&server, &lender}, [&] { return server.received.size() == 5; }));
  EXPECT_TRUE(HasPattern(server.received[4].message.body, kMiB));
  body.data[7] = ~body.data[7];
  EXPECT_EQ(server.received[4].message.body.data[7], body.data[7]);
  Settle({&lender});
  EXPECT_EQ(body.owner.use_count(), 6);
  server.received.clear();
  EXPECT_TRUE(PollUntil({&lender}, [&] { return IsSoleOwner(body.owner); }));
}

TEST_F(Lending, APeerThatDoesNotReadIsLentOnlySoMuch) {
  std::vector<Buffer> bodies;
  for (int i = 0; i < 12; ++i)
    lender->Send(connection, {.body = bodies.emplace_back(Shared(kMiB))});
  lender->Disconnect(connection);
  const auto is_withdrawn = [&](const Buffer& body) { return arena->IsWithdrawn(body); };
  EXPECT_EQ(std::ranges::count_if(bodies, is_withdrawn), 8);
}

TEST_F(Lending, BodiesOfAnySizeAlignmentAndOriginArriveInOrder) {
  const Buffer odd = SliceOf(pool.Take(kMiB), 4, kMiB / 2);
  std::copy_n(Pattern(odd.size).data, odd.size, odd.data);
  // What follows lies in a later window.
  const Buffer gap = pool.Take(200 * kMiB);
  const std::vector<Buffer> bodies = {
      Shared(100),       Shared(3 * kMiB), odd,
      Pattern(kMiB / 2), Shared(40'001),   pool.CopyOf(Pattern(65 * kMiB))};
  std::size_t arrived = 0;
  server.on_message = [&](Connection, const Message& message) {
    EXPECT_TRUE(HasPattern(message.body, bodies.at(arrived++).size));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(message.body.data) % 8, 0);
  };
  for (const Buffer& body : bodies) lender->Send(connection, {.body = body});
  ASSERT_TRUE(RunUntil({&server, &lender}, [&] { return arrived == bodies.size(); }));

  server.on_message = nullptr;
  const Buffer late = SliceOf(bodies.back(), 0, kMiB);
  lender->Send(connection, {.body = late});
  ASSERT_TRUE(RunUntil({&server}, [&] { return !server.received.empty(); }));
  EXPECT_TRUE(HasPattern(server.received[0].message.body, kMiB));
}

TEST_F(Lending, APeerThatWakesAfterTheConnectionWasGivenUpReadsWhatWasSent) {
  const Buffer whole = Shared(kMiB);
  const Buffer body = SliceOf(whole, 0, kMiB / 2 + 8);
  const Connection second = lender->Connect(name);
  lender->Send(connection, {.body = body});
  lender->Send(second, {.body = body});
  lender->Disconnect(connection);
  EXPECT_TRUE(HasPattern(whole, kMiB));
  // It shares a page with the body, and must outlast the second withdrawal.
  whole.data[body.size] = std::byte{0x55};
  lender->Disconnect(second);
  EXPECT_EQ(whole.data[body.size], std::byte{0x55});
  std::copy_n(Pattern(kMiB, 1).data, kMiB, whole.data);
  lender->Send(lender->Connect(name), {.header = "later", .body = whole});

  ASSERT_TRUE(RunUntil({&server, &lender}, [&] { return server.received.size() == 3; }));
  lender.van.reset();
  for (const auto& [from, message] : server.received) {
    EXPECT_TRUE(message.header.empty() ? HasPattern(message.body, body.size)
                                       : HasPattern(message.body, kMiB, 1));
  }
}

TEST_F(ShmVanTest, DropsAPeerThatLendsWhatItDoesNotHave) {
  const std::shared_ptr<SharedArena> arena = SharedArena::Make();
  ASSERT_NE(arena->Allocate(64 * kMiB), nullptr);
  const UniqueFd unsealed(memfd_create("unsealed", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), kMiB), 0);
  for (const auto& [file, layout] : std::vector<std::pair<int, ShmLayout>>{
           {-1, {.body_size = 8, .arena_offset = 0}},
           {unsealed.get(), {.body_size = 8, .arena_offset = 0}},
           {arena->file(), {.body_size = 9, .arena_offset = 64 * kMiB - 8}},
           {arena->file(), {.body_size = 16, .arena_offset = ~0ULL - 7}},
           {arena->file(), {.body_size = 2 * kMiB, .arena_offset = 0}}}) {
    ExpectDropped(
        [&, file = file, layout = layout](RawPeer& peer) {
          if (file >= 0) peer.socket->SendFile(file);
          peer.Write(layout, kRingAlignment);
        },
        "names shared memory that has not come");
  }
  ExpectServerStillWorks();
}

TEST_F(ShmVanTest, RefusesMemoryThatCouldFault) {
  const UniqueFd unsealed(memfd_create("unsealed", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), ShmSegment::kFileBytes), 0);
  const UniqueFd empty(memfd_create("empty", MFD_ALLOW_SEALING));
  ASSERT_EQ(fcntl(empty.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  for (const int file : {unsealed.get(), empty.get(), -1}) {
    const std::shared_ptr<ShmSocket> socket = ShmSocket::Connect(name);
    file >= 0 ? socket->SendFile(file) : socket->WakePeer();
    EXPECT_TRUE(PollUntil({&server}, [&] { return !socket->Drain(); }));
  }
  ExpectServerStillWorks();
  EXPECT_THAT(server.lost, IsEmpty());
}

TEST_F(ShmVanTest, RefusesAnotherUserInBothDirections) {
  constexpr uid_t kNobody = 65534;
  if (geteuid() != 0 || seteuid(kNobody) != 0) GTEST_SKIP() << "only root can be another user";
  const Connection as_nobody = client->Connect(name);
  ASSERT_EQ(seteuid(0), 0);
  ASSERT_TRUE(RunUntil({&client}, [&] { return client.lost.contains(as_nobody); }));
  EXPECT_THAT(client.lost[as_nobody], HasSubstr("another user"));

  const Connection as_root = client->Connect(name);
  client->Send(as_root, {.header = "from root"});
  ASSERT_EQ(seteuid(kNobody), 0);
  EXPECT_TRUE(RunUntil({&server, &client},
                       [&] { return client.lost.contains(as_root) || !server.received.empty(); }));
  ASSERT_EQ(seteuid(0), 0);
  EXPECT_THAT(server.Headers(), IsEmpty());
}

TEST_F(ShmVanTest, RunningOutOfDescriptorsLosesOnlyNewConnections) {
  if (!DescriptorShortage::kPossible) GTEST_SKIP() << "the sanitizer needs descriptors";
  ExpectServerStillWorks();
  const Connection unaccepted = client->Connect(name);
  Connection unmade = 0;
  {
    const DescriptorShortage shortage(0);
    unmade = client->Connect(name);
    EXPECT_TRUE(RunUntil({&server, &client}, [&] { return client.lost.size() == 2; }));
  }
  EXPECT_TRUE(client.lost.contains(unaccepted));
  EXPECT_THAT(client.lost[unmade], HasSubstr("ulimit -n"));
  ExpectServerStillWorks();
}

}  // namespace
}  // namespace kvstore
