// The parts of the commands that the real binary could show only on a public or a default address.
#include <csignal>

#include "server/access/access_options.h"
#include "server/cli/serve/startup.h"
#include "server/cli/serve/stop_signal.h"
#include "server/cli/status/status_table.h"
#include "server/cli/status/status_window.h"
#include "server/metrics/status_json.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

TEST(StartupTest, ATakenMetricsPortIsFatalOnlyIfItWasChosen) {
  const auto other = Must(HttpEndpoint::Start("127.0.0.1:0"));
  Config config{.metrics = other->address(), .metrics_chosen = false};
  EXPECT_EQ(Must(StartMetrics(config)), nullptr);
  config.metrics_chosen = true;
  EXPECT_TRUE(Fails(StartMetrics(config), absl::StatusCode::kAlreadyExists, "metrics: "));
}

TEST(StartupTest, TellsLoopbackFromOtherAddresses) {
  for (const char* text : {"unix:///a", "127.0.0.1:1", "127.8.0.1:1", "[::1]:1", "localhost:1"}) {
    EXPECT_FALSE(ReachesBeyondLoopback(Must(ParseAddress(text)))) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "node:1", "127.example:1"}) {
    EXPECT_TRUE(ReachesBeyondLoopback(Must(ParseAddress(text)))) << text;
  }
}

TEST(StopSignalDeathTest, EndsAProcessThatLingersAndFailsOnlyIfWorkWasLeft) {
  const auto linger = [](bool work_done) {
    StopSignal stop(absl::Milliseconds(1));
    if (work_done) stop.SetWorkDone();
    kill(getpid(), SIGTERM);
    stop.Wait();
    pause();
  };
  EXPECT_EXIT(linger(false), testing::ExitedWithCode(1), "exiting without waiting");
  EXPECT_EXIT(linger(true), testing::ExitedWithCode(0), "stopping on SIGTERM");
}

TEST(StatusTableTest, ShowsTroubleAndLeavesOutWhatIsZero) {
  const CacheStats stats = {
      .lookup_tokens = 8,
      .hit_tokens = 6,
      .tiers = {{.state = {.name = "nvme",
                           .type = "disk",
                           .detail = "/mnt/a",
                           .healthy = false,
                           .capacity_bytes = 4096,
                           .used_bytes = 1024,
                           .last_error = "it is full"},
                 .io_errors = 3,
                 .dropped_chunks = {{"backlog", 2}, {"full", 0}},
                 .guard = {.breaker = Breaker::kOpenForWrites}}},
      .engines = {{.info = {"vllm\x1b[2J", "1.0", 1, 2}, .last_error = "bad\nlayout"}}};
  const std::string table = Must(StatusTable(StatusJson(stats)));
  EXPECT_THAT(table, HasSubstr("hit rate 75.0% (6 of 8 tokens)\n"));
  EXPECT_THAT(table, ContainsRegex("nvme +FAILING +1 KiB +4 KiB +25.0%"));
  EXPECT_THAT(table, HasSubstr("  dropped chunks: backlog=2\n  errors: io_errors=3\n"));
  EXPECT_THAT(table, HasSubstr("  breaker: open_for_writes\n  last error: it is full\n"));
  EXPECT_THAT(table, HasSubstr("vllm?[2J  1.0      1 of 2"));
  EXPECT_THAT(table, HasSubstr("  last error: bad?layout\n"));
  EXPECT_THAT(table, Not(HasSubstr("NAMESPACE")));
}

// Of a daemon that has done the same work `times` over.
std::string StatusAfter(uint64_t times) {
  CacheStats stats = {.lookup_tokens = 100 * times,
                      .hit_tokens = 75 * times,
                      .missed_tokens = {{"evicted", 25 * times}, {"failed", 0}},
                      .tiers = {{.state = {.name = "nvme",
                                           .type = "disk",
                                           .healthy = true,
                                           .capacity_bytes = 4096,
                                           .used_bytes = 1024},
                                 .hit_tokens = 50 * times,
                                 .read_bytes = 3'000'000 * times,
                                 .written_bytes = 1'000'000 * times,
                                 .dropped_chunks = {{"backlog", times}},
                                 .curve = {{0.5, 2048, 0.25}, {1, 4096, 0.5}}}}};
  stats.load_latency.counts[0] = 98 * times;
  stats.load_latency.counts[7] = stats.load_latency.counts[9] = times;
  stats.tiers[0].read_latency.counts.back() = times;
  return StatusJson(stats);
}

std::string RatesAt(StatusWindow& window, int64_t second, uint64_t times) {
  return Must(RatesTable(Must(window.Add(StatusAfter(times), absl::FromUnixSeconds(second)))));
}

TEST(StatusWindowTest, ShowsTheRatesOfTheLatestSecondsOnly) {
  StatusWindow window(absl::Seconds(10));
  EXPECT_THAT(RatesAt(window, 0, 1000), HasSubstr("last 0 s: hit rate - of 0 tokens\n"));
  RatesAt(window, 5, 5000);
  RatesAt(window, 10, 5001);
  const std::string table = RatesAt(window, 15, 5020);
  EXPECT_THAT(table, HasSubstr("in the last 10 s: hit rate 75.0% of 2000 tokens\n"
                               "missed: evicted 25.0%\n"
                               "p99: lookup -, load <5 ms, store -\n"));
  EXPECT_THAT(table, ContainsRegex("nvme +ok +25.0% +50.0% +6 MB +2 MB +>10000 ms +-\n"));
  EXPECT_THAT(table, HasSubstr("at this rate: 173 GB\n  dropped chunks: backlog=20\n"));
  EXPECT_THAT(table, ContainsRegex("SIZE x0.5 +SIZE x1\nnvme +25.0% +50.0%\n"));
}

TEST(StatusWindowTest, StartsAgainWithTheDaemon) {
  StatusWindow window(absl::Seconds(10));
  RatesAt(window, 0, 1);
  RatesAt(window, 1, 9);
  EXPECT_THAT(RatesAt(window, 2, 5), HasSubstr("last 0 s: hit rate - of 0 tokens\n"));
  EXPECT_THAT(RatesAt(window, 3, 6), HasSubstr("last 1 s: hit rate 75.0% of 100 tokens\n"));
}

TEST(StatusTableTest, AnAnswerOfAnotherShapeIsAnError) {
  for (const char* json : {"", "[]", R"({"tiers": 1})"}) {
    EXPECT_TRUE(Fails(StatusTable(json), absl::StatusCode::kFailedPrecondition, "use --json"));
    EXPECT_TRUE(Fails(StatusWindow(absl::Seconds(1)).Add(json, absl::UnixEpoch()),
                      absl::StatusCode::kFailedPrecondition, "use --json"));
  }
}

}  // namespace
}  // namespace kvloft
