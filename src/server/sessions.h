#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "node/timeline.h"
#include "protocol/batch.h"
#include "protocol/control.h"
#include "table/partition.h"

namespace kvstore {

// One accepted connection. Never reused, so what is meant for a lost one goes nowhere.
using SessionId = int;

// A client's record that has yet to be answered.
struct Request {
  SessionId session = 0;
  // -1 for a reader.
  int rank = -1;
  RequestRecord record;
  // Not yet given back.
  std::uint64_t credit = 0;
  // While credit is owed, it still lies where the van put it.
  Buffer payload;
  // If there is a timeline.
  Timeline::Time arrived = 0;
};

// What a client, or a primary, is to be told.
struct Answer {
  static Answer To(const Request& request) {
    return {request.session, ReplyRecord::To(request.record), request.credit, request.arrived};
  }

  SessionId session = 0;
  ReplyRecord record;
  // Those of the request.
  std::uint64_t credit = 0;
  Timeline::Time arrived = 0;
  Buffer payload;
};

// Partitions that are arriving in pieces, by key and block.
using StagedPartitions = std::map<std::pair<KeyId, std::uint32_t>, Partition>;

// The workers, readers and primaries that have attached to a server, and what goes back to them.
class Sessions {
 public:
  struct Session {
    Role role;
    // A worker's rank or a server's id.
    int slot;
    BatchWriter writer;
    // From a primary, for a kState to come.
    std::vector<Buffer> arrays;
    StagedPartitions partitions;
  };

  // These outlive this. `timeline` may be null.
  Sessions(BufferPool& pool, std::vector<Outgoing>& out, const Timeline* timeline,
           const Tuning& tuning)
      : pool_(pool), out_(out), timeline_(timeline), tuning_(tuning) {}

  SessionId Open(Role role, int slot);
  void Close(SessionId id) { sessions_.erase(id); }
  Session* Find(SessionId id);
  const std::map<SessionId, Session>& all() const { return sessions_; }

  // These do nothing for a session that has closed.
  void Send(SessionId to, const proto::Control& message);
  void Send(const Answer& answer);
  // The client is to ask the block's primary.
  void Refuse(Answer answer);
  void Refuse(const Request& request) { Refuse(Answer::To(request)); }
  void GiveCredit(SessionId to, std::uint64_t credit);

  void NoteStamp(std::uint64_t stamp) { newest_stamp_ = std::max(newest_stamp_, stamp); }
  std::uint64_t newest_stamp() const { return newest_stamp_; }

  // Sends the answers that were waiting for company.
  void Flush();

 private:
  BatchWriter* WriterTo(SessionId id);

  BufferPool& pool_;
  std::vector<Outgoing>& out_;
  const Timeline* timeline_;
  const Tuning& tuning_;
  std::map<SessionId, Session> sessions_;
  SessionId last_id_ = 0;
  std::vector<SessionId> unflushed_;
  std::uint64_t newest_stamp_ = 0;
};

}  // namespace kvstore
