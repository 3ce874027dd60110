#include "node/timeline.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "glog/logging.h"
#include "nlohmann/json.hpp"

namespace kvstore {
namespace {

// Several such files together are as much as Perfetto loads in a browser.
constexpr std::uint64_t kMostTimelineBytes = std::uint64_t{128} << 20;

constexpr std::array kPhaseNames = {"copy", "queue", "network", "waiting", "update"};

}  // namespace

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Open(const Config& config, NodeId self,
                                                         std::uint64_t incarnation) {
  if (config.timeline_dir.empty()) return nullptr;
  // Unlike a pid, the incarnation differs between hosts, and between a process's stores.
  const auto process = static_cast<std::uint32_t>(incarnation >> 34) + 1;
  const std::string name = self.rank < 0 ? NameOf(self.role) : Describe(self);
  std::string file = absl::StrFormat("%s-%d.json", name, process);
  std::ranges::replace(file, ' ', '-');
  std::error_code error;
  std::filesystem::create_directories(config.timeline_dir, error);
  std::unique_ptr<Timeline> timeline(new Timeline(config.timeline_dir + "/" + file, process));
  if (!timeline->file_) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot write a timeline in '%s': %s. Give KVSTORE_TIMELINE_DIR a directory that every "
        "node may write to, or unset it.",
        config.timeline_dir, error ? error.message() : ErrnoText(errno)));
  }
  timeline->Name("process_name", 0, absl::StrFormat("%s on %s", name, HostName()));
  return timeline;
}

Timeline::Timeline(std::string path, std::uint32_t process)
    : path_(std::move(path)),
      process_(process),
      start_(Microseconds(std::chrono::system_clock::now().time_since_epoch() -
                          Clock::now().time_since_epoch())),
      file_(path_) {}

// The trace format does not need the closing bracket, so a killed node's file is valid too.
Timeline::~Timeline() { file_ << "\n]\n"; }

void Timeline::Add(const KeySpec& key, std::uint32_t block, Phase phase, Time begin, Time end,
                   int last_worker) {
  const std::lock_guard lock(mutex_);
  if (!file_.is_open()) return;
  Track& track = TrackOf(key, block);
  begin = std::max(begin, track.end);
  if (end <= begin) return;
  track.end = end;
  Write(absl::StrFormat(
      R"({"ph":"X","name":"%s","pid":%d,"tid":%d,"ts":%d,"dur":%d%s})",
      kPhaseNames.at(static_cast<std::size_t>(phase)), process_, track.number, begin, end - begin,
      last_worker < 0 ? "" : absl::StrCat(R"(,"args":{"last_worker":)", last_worker, "}")));
}

Timeline::Track& Timeline::TrackOf(const KeySpec& key, std::uint32_t block) {
  const bool scratch = IsScratch(key.id());
  const auto [entry, is_new] =
      tracks_.try_emplace({scratch ? 0 : key.id(), block}, Track{tracks_.size() + 1});
  if (is_new) {
    const std::string name = scratch ? "collective calls" : key.name();
    Name("thread_name", entry->second.number,
         scratch || key.num_blocks() > 1 ? absl::StrFormat("%s [%d]", name, block) : name);
  }
  return entry->second;
}

void Timeline::Name(const char* kind, std::size_t track, const std::string& name) {
  const nlohmann::json event = {
      {"ph", "M"}, {"name", kind}, {"pid", process_}, {"tid", track}, {"args", {{"name", name}}}};
  Write(event.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace));
}

void Timeline::Write(std::string_view event) {
  file_ << (bytes_ == 0 ? "[\n" : ",\n") << event;
  bytes_ += event.size() + 2;
  if (bytes_ > kMostTimelineBytes)
    Stop(absl::StrFormat("it has reached %d MiB", kMostTimelineBytes >> 20));
}

void Timeline::Flush() {
  const std::lock_guard lock(mutex_);
  if (file_.is_open() && !file_.flush()) Stop("it cannot be written. Check the disk's space");
}

void Timeline::Stop(const std::string& why) {
  if (!file_.is_open()) return;
  LOG(WARNING) << "the timeline '" << path_ << "' ends here, and the job goes on: " << why << ".";
  file_ << "\n]\n";
  file_.close();
}

}  // namespace kvstore
