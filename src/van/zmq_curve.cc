#include "van/zmq_curve.h"

#include <array>
#include <utility>

#include "base/thread.h"
#include "van/zmq_socket.h"

namespace kvstore {
namespace {

// The positions of frames in a ZAP request (RFC 27).
constexpr std::size_t kZapRequestId = 1;
constexpr std::size_t kZapMechanism = 5;
constexpr std::size_t kZapClientKey = 6;

CurveKeys::Pair DerivePair(const std::string& secret, std::string_view purpose) {
  const Key256 seed = Blake2b(purpose, TextOf(Blake2b(secret)));
  CurveKeys::Pair pair;
  crypto_box_seed_keypair(pair.public_key.data(), pair.secret_key.data(), seed.data());
  return pair;
}

// Uses the C API, since cppzmq would treat the binary key as text.
void SetKey(zmq::socket_t& socket, int option, const Key256& key) {
  if (zmq_setsockopt(socket.handle(), option, key.data(), key.size()) != 0) throw zmq::error_t();
}

void AnswerRequest(zmq::socket_t& socket, const Key256& admitted) {
  Frames request;
  do {
    zmq::message_t& frame = request.emplace_back();
    Uninterrupted([&] { return socket.recv(frame); });
  } while (request.back().more());
  const bool admits = request.size() > kZapClientKey &&
                      request[kZapMechanism].to_string_view() == "CURVE" &&
                      IsSameKey(request[kZapClientKey].to_string_view(), admitted);
  const std::array<std::string_view, 6> reply = {
      "1.0", request.at(kZapRequestId).to_string_view(), admits ? "200" : "400", "", "", ""};
  for (const std::string_view& frame : reply) {
    const auto flags = &frame == &reply.back() ? zmq::send_flags::none : zmq::send_flags::sndmore;
    Uninterrupted([&] { return socket.send(zmq::buffer(frame), flags); });
  }
}

}  // namespace

CurveKeys::CurveKeys(const std::string& secret)
    : listener(DerivePair(secret, "kvstore listener")),
      dialer(DerivePair(secret, "kvstore dialer")) {}

void CurveKeys::SecureListener(zmq::socket_t& socket) const {
  socket.set(zmq::sockopt::curve_server, true);
  SetKey(socket, ZMQ_CURVE_SECRETKEY, listener.secret_key);
}

void CurveKeys::SecureDialer(zmq::socket_t& socket) const {
  SetKey(socket, ZMQ_CURVE_SERVERKEY, listener.public_key);
  SetKey(socket, ZMQ_CURVE_PUBLICKEY, dialer.public_key);
  SetKey(socket, ZMQ_CURVE_SECRETKEY, dialer.secret_key);
}

ZapHandler::ZapHandler(zmq::context_t& context, const Key256& admitted) : context_(context) {
  try {
    zmq::socket_t socket(context, zmq::socket_type::rep);
    socket.set(zmq::sockopt::linger, 0);
    Uninterrupted([&] { socket.bind("inproc://zeromq.zap.01"); });
    thread_ = StartThread([socket = std::move(socket), admitted]() mutable {
      try {
        while (true) AnswerRequest(socket, admitted);
      } catch (const zmq::error_t& error) {
        // Without its handler, the listener would admit anyone.
        CHECK_EQ(error.num(), ETERM) << error.what();
      }
    });
  } catch (const zmq::error_t& error) {
    ThrowExhausted("create a ZeroMQ socket", error.num());
  }
}

ZapHandler::~ZapHandler() {
  context_.shutdown();
  thread_.join();
}

}  // namespace kvstore
