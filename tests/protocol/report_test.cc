// What the scheduler makes of its nodes' vitals.

#include "scheduler/report.h"

#include "nlohmann/json.hpp"
#include "protocol/helpers.h"

namespace kvstore {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

proto::NodeStats StatsAt(int second, std::uint64_t steps) {
  proto::NodeStats stats;
  stats.set_noted_us(std::int64_t{1'000'000} * second);
  stats.set_last_step_us(stats.noted_us());
  stats.set_steps(steps);
  stats.set_sent_bytes(100 * steps);
  return stats;
}

TEST(Trend, RatesNeedTwoSamplesAndFallToZeroAtRest) {
  Trend trend;
  trend.Add(StatsAt(1, 4), At(std::chrono::seconds(1)));
  EXPECT_FALSE(trend.RatesOver(1));
  proto::NodeStats stats = StatsAt(2, 8);
  trend.Add(stats, At(std::chrono::seconds(2)));
  EXPECT_EQ(trend.RatesOver(1).value_or(Trend::Rates{}).sent, 400);
  EXPECT_EQ(trend.StepSeconds(At(std::chrono::seconds(2))), 0.25);

  stats.set_age_us(1'000'000);
  trend.Add(stats, At(std::chrono::seconds(3)));
  EXPECT_EQ(trend.RatesOver(1).value_or(Trend::Rates{.sent = -1}).sent, 0);
  EXPECT_EQ(trend.RatesOver(5).value_or(Trend::Rates{}).sent, 200);
  EXPECT_EQ(trend.StepSeconds(At(std::chrono::seconds(9))), 7);
}

TEST(Trend, AnOutlierStandsOutFromTheOthersThatAreKnown) {
  const auto twice = [](double own, double median) { return own > 2 * median; };
  EXPECT_THAT(FindOutliers({1, 3}, twice), ElementsAre(1));
  EXPECT_THAT(FindOutliers({5, std::nullopt, 1, 1, 9}, twice), ElementsAre(0, 4));
  EXPECT_THAT(FindOutliers({1, 3, 3, 3}, twice), IsEmpty());
  EXPECT_THAT(FindOutliers({std::nullopt, 3}, twice), IsEmpty());
}

TEST(Report, CountsAllReadersAndListsSoFewThatItFitsInAMessage) {
  const Config config;
  Coordinator job(config, /*job_id=*/1, /*term=*/1, {});
  proto::Control message;
  message.set_request_id(1);
  proto::Hello& hello = *message.mutable_hello();
  hello.set_role(static_cast<std::uint32_t>(Role::kReader));
  hello.set_rank(-1);
  hello.set_num_workers(1);
  hello.set_num_servers(1);
  for (std::uint64_t reader = 1; reader <= 1500; ++reader) {
    hello.mutable_node()->set_incarnation(reader);
    ASSERT_EQ(job.OnMessage({0, reader}, message, {}), absl::OkStatus());
  }
  const auto report = nlohmann::json::parse(WriteReport(config, job, Monitor(job), {}));
  EXPECT_EQ(report.at("readers"), 1500);
  EXPECT_EQ(report.at("nodes").size(), 1 + 1000);
}

}  // namespace
}  // namespace kvstore
