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

// Identifies an accepted connection. Ids are never reused, so an answer for a lost connection is
// dropped.
using SessionId = int;

// A client's record that has yet to be answered.
struct Request {
  SessionId session = 0;
  // -1 for a reader.
  int rank = -1;
  RequestRecord record;
  // The sender's flow-control credit that this request still holds.
  std::uint64_t credit = 0;
  // While the request holds credit, this is still in the van's buffer.
  Buffer payload;
  // Set only if there is a timeline.
  Timeline::Time arrived = 0;
};

// What a client, or a primary, is to be told.
struct Answer {
  static Answer To(const Request& request) {
    return {request.session, ReplyRecord::To(request.record), request.credit, request.arrived};
  }

  SessionId session = 0;
  ReplyRecord record;
  // These two are copied from the request.
  std::uint64_t credit = 0;
  Timeline::Time arrived = 0;
  Buffer payload;
};

// Partitions that are arriving in pieces, by key and block.
using StagedPartitions = std::map<std::pair<KeyId, std::uint32_t>, Partition>;

// The connections that workers, readers and primaries have made to one lane of a server. It batches
// the answers that go back on each. The parts of ShardStore use it on the lane's thread.
class Sessions {
 public:
  struct Session {
    Role role;
    // A worker's rank or a server's id.
    int slot;
    BatchWriter writer;
    // What a primary has sent ahead of a kState entry.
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
  // Tells the client to send the request again, to the block's present primary.
  void Refuse(Answer answer);
  void Refuse(const Request& request) { Refuse(Answer::To(request)); }
  void GiveCredit(SessionId to, std::uint64_t credit);

  void NoteStamp(std::uint64_t stamp) { newest_stamp_ = std::max(newest_stamp_, stamp); }
  std::uint64_t newest_stamp() const { return newest_stamp_; }

  // Sends the batches that are not yet full.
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
