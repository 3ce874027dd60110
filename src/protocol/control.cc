#include "protocol/control.h"

#include "absl/strings/str_format.h"
#include "protocol/frame.h"

namespace kvstore {

proto::NodeId ToProto(NodeId id) {
  proto::NodeId result;
  result.set_role(static_cast<std::uint32_t>(id.role));
  result.set_rank(id.rank);
  return result;
}

NodeId FromProto(const proto::NodeId& id) { return {static_cast<Role>(id.role()), id.rank()}; }

std::string Describe(NodeId id) { return absl::StrFormat("%s %d", NameOf(id.role), id.rank); }

std::string Describe(NodeId id, const proto::Node& node) {
  return absl::StrFormat("%s (host %s, pid %d)", Describe(id), node.host(), node.pid());
}

std::string DescribeRanks(Role role, const std::vector<int>& ranks) {
  std::string text = absl::StrFormat("%s%s ", NameOf(role), ranks.size() == 1 ? "" : "s");
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppendFormat(&text, "%s%d", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) absl::StrAppendFormat(&text, "-%d", ranks[last]);
    first = last + 1;
  }
  return text;
}

proto::Failure ToProto(const Failure& failure) {
  proto::Failure result;
  result.set_code(static_cast<int>(failure.status.code()));
  result.set_message(std::string(failure.status.message()));
  if (failure.culprit) *result.mutable_culprit() = ToProto(*failure.culprit);
  return result;
}

Failure FromProto(const proto::Failure& failure) {
  const auto code = failure.code() > 0 ? static_cast<absl::StatusCode>(failure.code())
                                       : absl::StatusCode::kInternal;
  Failure result{.status = absl::Status(code, failure.message())};
  if (failure.has_culprit()) result.culprit = FromProto(failure.culprit());
  return result;
}

proto::Settings ToProto(const std::string& optimizer, const Options& options) {
  proto::Settings settings;
  settings.set_optimizer(optimizer);
  for (const auto& [name, value] : options) {
    proto::Settings::Option& option = *settings.add_options();
    option.set_name(name);
    if (const auto* number = std::get_if<double>(&value.variant())) {
      option.set_number(*number);
    } else if (const auto* flag = std::get_if<bool>(&value.variant())) {
      option.set_flag(*flag);
    } else if (const auto* text = std::get_if<std::string>(&value.variant())) {
      option.set_text(*text);
    } else {
      const auto& list = std::get<std::vector<double>>(value.variant());
      option.mutable_list()->mutable_values()->Add(list.begin(), list.end());
    }
  }
  return settings;
}

Options OptionsOf(const proto::Settings& settings) {
  Options options;
  for (const proto::Settings::Option& option : settings.options()) {
    if (option.has_flag()) {
      options.Set(option.name(), option.flag());
    } else if (option.has_text()) {
      options.Set(option.name(), option.text());
    } else if (option.has_list()) {
      const auto& values = option.list().values();
      options.Set(option.name(), std::vector<double>(values.begin(), values.end()));
    } else {
      options.Set(option.name(), option.number());
    }
  }
  return options;
}

proto::Control ReplyTo(std::uint64_t request_id, const absl::Status& status) {
  proto::Control reply;
  reply.set_reply_to(request_id);
  if (!status.ok()) *reply.mutable_error() = ToProto(Failure{status});
  return reply;
}

Message Encode(const proto::Control& control) {
  Message message{.header = FramePrefix(FrameKind::kControl)};
  control.AppendToString(&message.header);
  return message;
}

}  // namespace kvstore
