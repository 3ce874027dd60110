#include "server/sessions.h"

#include <algorithm>

namespace kvstore {

SessionId Sessions::Open(Role role, int slot) {
  ++last_id_;
  sessions_.emplace(last_id_, Session{role, slot, BatchWriter(last_id_, pool_, out_, tuning_)});
  return last_id_;
}

Sessions::Session* Sessions::Find(SessionId id) {
  const auto found = sessions_.find(id);
  return found == sessions_.end() ? nullptr : &found->second;
}

void Sessions::Send(SessionId to, const proto::Control& message) {
  if (sessions_.contains(to)) out_.push_back({to, Encode(message)});
}

void Sessions::Send(const Answer& answer) {
  BatchWriter* writer = WriterTo(answer.session);
  if (writer == nullptr) return;
  writer->GiveCredit(answer.credit);
  writer->NoteStamp(newest_stamp_);
  ReplyRecord reply = answer.record;
  const Timeline::Time held = timeline_ != nullptr ? timeline_->Now() - answer.arrived : 0;
  reply.held_us = static_cast<std::uint32_t>(std::min<Timeline::Time>(held, UINT32_MAX));
  writer->Add(reply, answer.payload);
}

void Sessions::Refuse(Answer answer) {
  answer.record.op = Op::kRefused;
  answer.payload = {};
  Send(answer);
}

void Sessions::GiveCredit(SessionId to, std::uint64_t credit) {
  if (BatchWriter* writer = WriterTo(to)) writer->GiveCredit(credit);
}

BatchWriter* Sessions::WriterTo(SessionId id) {
  Session* session = Find(id);
  if (session == nullptr) return nullptr;
  if (session->writer.empty()) unflushed_.push_back(id);
  return &session->writer;
}

void Sessions::Flush() {
  for (const SessionId id : unflushed_) {
    if (Session* session = Find(id)) session->writer.Flush();
  }
  unflushed_.clear();
}

}  // namespace kvstore
