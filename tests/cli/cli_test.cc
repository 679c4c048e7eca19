// The parts of the commands that the real binary could show only on a public or a default address.
#include <csignal>

#include "server/access/loopback.h"
#include "server/cli/startup.h"
#include "server/cli/status_table.h"
#include "server/cli/stop_signal.h"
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

TEST(StatusTableTest, AnAnswerOfAnotherShapeIsAnError) {
  for (const char* json : {"", "[]", R"({"tiers": 1})"}) {
    EXPECT_TRUE(Fails(StatusTable(json), absl::StatusCode::kFailedPrecondition, "use --json"));
  }
}

}  // namespace
}  // namespace kvloft
