#include <arpa/inet.h>
#include <sys/socket.h>

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "common/unique_fd.h"
#include "server/metrics/http_endpoint.h"
#include "server/metrics/prometheus_text.h"
#include "server/metrics/status_json.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

// No two numbers are the same, so that one in the wrong place shows.
CacheStats SampleStats() {
  LatencyHistogram reads;
  for (const int ms : {1, 499, 20'000}) reads.Record(absl::Milliseconds(ms));
  const TierStats disk = {.state = {.name = "nvme",
                                    .type = "disk",
                                    .detail = "/mnt/a",
                                    .healthy = false,
                                    .capacity_bytes = 7'000'000'000'001,
                                    .used_bytes = 11,
                                    .pinned_bytes = 12,
                                    .chunks = 13,
                                    .evicted_chunks = 14,
                                    .last_error = "no answer"},
                          .hit_tokens = 15,
                          .read_bytes = 16,
                          .written_bytes = 17,
                          .checksum_failures = 18,
                          .io_errors = 19,
                          .backlog_bytes = 20,
                          .dropped_chunks = {{"backlog", 21}, {"full", 0}},
                          .read_latency = reads.Read(),
                          .curve = {{0.5, 26, 0.25}},
                          .guard = {true, Breaker::kOpen, 41, 42, 43, 44},
                          .offered_bytes = 47};
  return {.leases = 2,
          .transfers_in_flight = 3,
          .lookup_tokens = 4,
          .hit_tokens = 5,
          .missed_tokens = {{"evicted", 6}},
          .tiers = {{.state = {"memory", "memory"}}, disk},
          .engines = {{{"vllm", "0.1", 7, 8},
                       "cuda",
                       9,
                       "bad layout",
                       "why",
                       std::nullopt,
                       {45, 46},
                       {{.name = "llama", .reason = "it differs"}}}},
          .namespaces = {{.spec = {"", "llama", {{"dtype", "bf16"}}, 256, {{4096, 22}}},
                          .lookup_tokens = 23,
                          .hit_tokens = 24,
                          .missed_tokens = {{"evicted", 25}}}}};
}

TEST(StatusJsonTest, HasTheDaemonItsTiersItsEnginesAndItsNamespaces) {
  const std::string json = StatusJson(SampleStats());
  for (const char* part : {
           R"("attachments":1,"leases":2,"transfers_in_flight":3,"lookup_tokens":4,"hit_tokens":5,)"
           R"("missed_tokens":{"evicted":6})",
           R"("tiers":[{"name":"memory","type":"memory")",
           R"({"name":"nvme","type":"disk","detail":"/mnt/a","healthy":false,)"
           R"("capacity_bytes":7000000000001,"used_bytes":11,"pinned_bytes":12,"backlog_bytes":20,)"
           R"("chunks":13,"evicted_chunks":14,"purged_chunks":0,"expired_chunks":0,)"
           R"("purge_pending":false,"tenants":[],)"
           R"("hit_tokens":15,"read_bytes":16,"written_bytes":17,)"
           R"("offered_bytes":47,)"
           R"("checksum_failures":18,"io_errors":19,"dropped_chunks":{"backlog":21,"full":0},)"
           R"("hit_rate_curve":[{"scale":0.5,"capacity_bytes":26,"hit_rate":0.25}])",
           R"("read_only":true,"breaker":"open","breaker_trips":41,"timeouts":42,)"
           R"("queued_calls":43,"stuck_bytes":44,"last_error":"no answer")",
           R"("engines":[{"tenant":"","engine":"vllm",)"
           R"("version":"0.1","rank":7,"ranks":8,"copy_path":"cuda",)"
           R"("registered_bytes":9,"last_error":"bad layout","copy_path_reason":"why",)"
           R"("prefill":null,"engine_cache":null,)"
           R"("audits_passed":45,"audits_failed":46,"stopped_namespaces":[{"id":)",
           R"("name":"llama","reason":"it differs"}]}])",
           R"("name":"llama","fingerprint":{"dtype":"bf16"},"chunk_tokens":256,)"
           R"("groups":[{"chunk_bytes":4096,"window_chunks":22}],"lookup_tokens":23,)"
           R"("hit_tokens":24,"missed_tokens":{"evicted":25},)"
           R"("lookups":0,"short_lookups":0,"engine_tokens":0}])",
       }) {
    EXPECT_THAT(json, HasSubstr(part));
  }
}

TEST(StatusJsonTest, EmptyListsAndMapsKeepTheirKind) {
  EXPECT_THAT(StatusJson({}), HasSubstr(R"("missed_tokens":{},)"));
  EXPECT_THAT(
      StatusJson({}),
      EndsWith(R"("tiers":[],"absent_storage":[],"engines":[],"namespaces":[],"gpus":[]})"));
}

TEST(StatusJsonTest, ShowsGpusOnlyToAnAdmin) {
  const GpuStats gpu{.uuid = "GPU-1"};
  CacheStats stats;
  EXPECT_THAT(StatusJson(stats, {gpu}), HasSubstr(R"("gpus":[{"uuid":"GPU-1")"));
  stats.only_tenant = "guest";
  EXPECT_THAT(StatusJson(stats, {gpu}), HasSubstr(R"("gpus":[])"));
}

TEST(StatusJsonTest, ReplacesBytesThatAreNotUtf8) {
  CacheStats stats = SampleStats();
  stats.namespaces[0].spec.name = "a\xFF\n";
  stats.namespaces[0].spec.fingerprint = {{"\xC3", "\u00E9"}};
  EXPECT_THAT(StatusJson(stats),
              HasSubstr("\"name\":\"a\uFFFD\\n\",\"fingerprint\":{\"\uFFFD\":\"\u00E9\"}"));
}

TEST(PrometheusTextTest, HasEachNumberUnderItsName) {
  const std::string text = PrometheusText(SampleStats());
  for (const char* line : {
           "kvloft_attachments 1",
           "kvloft_leases 2",
           "kvloft_transfers_in_flight 3",
           "kvloft_lookup_tokens_total 4",
           "kvloft_hit_tokens_total 5",
           R"(kvloft_missed_tokens_total{reason="evicted"} 6)",
           R"(kvloft_tier_info{tier="nvme",type="disk"} 1)",
           R"(kvloft_tier_healthy{tier="memory"} 1)",
           R"(kvloft_tier_healthy{tier="nvme"} 0)",
           R"(kvloft_tier_capacity_bytes{tier="nvme"} 7000000000001)",
           R"(kvloft_tier_used_bytes{tier="nvme"} 11)",
           R"(kvloft_tier_pinned_bytes{tier="nvme"} 12)",
           R"(kvloft_tier_chunks{tier="nvme"} 13)",
           R"(kvloft_tier_evicted_chunks_total{tier="nvme"} 14)",
           R"(kvloft_tier_hit_tokens_total{tier="nvme"} 15)",
           R"(kvloft_tier_read_bytes_total{tier="nvme"} 16)",
           R"(kvloft_tier_written_bytes_total{tier="nvme"} 17)",
           R"(kvloft_tier_checksum_failures_total{tier="nvme"} 18)",
           R"(kvloft_tier_io_errors_total{tier="nvme"} 19)",
           R"(kvloft_tier_breaker_state{tier="nvme"} 2)",
           R"(kvloft_tier_breaker_trips_total{tier="nvme"} 41)",
           R"(kvloft_tier_timeouts_total{tier="nvme"} 42)",
           R"(kvloft_tier_queued_calls{tier="nvme"} 43)",
           R"(kvloft_tier_stuck_bytes{tier="nvme"} 44)",
           R"(kvloft_tier_backlog_bytes{tier="nvme"} 20)",
           R"(kvloft_tier_dropped_chunks_total{tier="nvme",reason="backlog"} 21)",
           R"(kvloft_tier_dropped_chunks_total{tier="nvme",reason="full"} 0)",
           R"(kvloft_tier_estimated_hit_ratio{tier="nvme",scale="0.5"} 0.25)",
       }) {
    EXPECT_THAT(text, HasSubstr(absl::StrCat("\n", line, "\n")));
  }
}

TEST(PrometheusTextTest, BucketsAreCumulative) {
  const std::string text = PrometheusText(SampleStats());
  for (const char* line :
       {R"(_bucket{tier="nvme",le="0.0005"} 0)", R"(_bucket{tier="nvme",le="0.001"} 1)",
        R"(_bucket{tier="nvme",le="10"} 2)", R"(_bucket{tier="nvme",le="+Inf"} 3)",
        R"(_count{tier="nvme"} 3)", R"(_sum{tier="nvme"} 20.5)"}) {
    EXPECT_THAT(text, HasSubstr(absl::StrCat("kvloft_tier_read_duration_seconds", line, "\n")));
  }
}

TEST(PrometheusTextTest, ClientsCannotAddSeries) {
  CacheStats stats = SampleStats();
  const auto lines = std::ranges::count(PrometheusText(stats), '\n');
  stats.engines.resize(100);
  stats.namespaces.resize(100);
  const std::string text = PrometheusText(stats);
  EXPECT_EQ(std::ranges::count(text, '\n'), lines);
  EXPECT_THAT(text, Not(HasSubstr("llama")));
}

UniqueFd ConnectTo(const HttpEndpoint& endpoint) {
  const int port = std::stoi(endpoint.address().substr(endpoint.address().rfind(':') + 1));
  const sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  UniqueFd fd(socket(AF_INET, SOCK_STREAM, 0));
  EXPECT_EQ(connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  return fd;
}

std::string Ask(const HttpEndpoint& endpoint, const std::string& method_and_path) {
  const UniqueFd fd = ConnectTo(endpoint);
  const std::string request = method_and_path + " HTTP/1.1\r\nHost: localhost\r\n\r\n";
  EXPECT_EQ(write(fd.get(), request.data(), request.size()), request.size());
  std::string response;
  char block[4096];
  for (ssize_t n = 0; (n = read(fd.get(), block, sizeof(block))) > 0;) response.append(block, n);
  return response;
}

TEST(HttpEndpointTest, IsAliveAllTheTimeAndReadyOnlyWhileServing) {
  const auto endpoint = Must(HttpEndpoint::Start("127.0.0.1:0"));
  const auto expect_not_ready = [&] {
    EXPECT_THAT(Ask(*endpoint, "GET /healthz"), StartsWith("HTTP/1.1 200"));
    EXPECT_THAT(Ask(*endpoint, "GET /readyz"), StartsWith("HTTP/1.1 503"));
    EXPECT_THAT(Ask(*endpoint, "GET /metrics"), StartsWith("HTTP/1.1 503"));
  };
  expect_not_ready();
  endpoint->SetReady(SampleStats);
  EXPECT_THAT(Ask(*endpoint, "GET /readyz"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(Ask(*endpoint, "GET /metrics?x=1"), EndsWith(PrometheusText(SampleStats())));
  endpoint->SetNotReady();
  expect_not_ready();
}

TEST(HttpEndpointTest, ASlowScrapeHoldsUpNoProbe) {
  const auto endpoint = Must(HttpEndpoint::Start("127.0.0.1:0"));
  std::future<std::string> probe;
  endpoint->SetReady([&] {
    probe = std::async(std::launch::async, [&] { return Ask(*endpoint, "GET /readyz"); });
    EXPECT_EQ(probe.wait_for(std::chrono::seconds(20)), std::future_status::ready);
    return SampleStats();
  });
  Ask(*endpoint, "GET /metrics");
  EXPECT_THAT(probe.get(), StartsWith("HTTP/1.1 200"));
}

TEST(HttpEndpointTest, AnswersOtherRequestsWithTheirStatus) {
  const auto endpoint = Must(HttpEndpoint::Start("localhost:0"));
  const UniqueFd silent_client = ConnectTo(*endpoint);
  EXPECT_THAT(Ask(*endpoint, "GET /"), StartsWith("HTTP/1.1 404"));
  EXPECT_THAT(Ask(*endpoint, "POST /metrics"), StartsWith("HTTP/1.1 405"));
  EXPECT_THAT(Ask(*endpoint, "HEAD /healthz"), EndsWith("\r\n\r\n"));
}

TEST(HttpEndpointTest, ATakenPortIsRefused) {
  const auto first = Must(HttpEndpoint::Start("127.0.0.1:0"));
  EXPECT_TRUE(Fails(HttpEndpoint::Start(first->address()), absl::StatusCode::kAlreadyExists,
                    first->address() + " is already in use"));
}

}  // namespace
}  // namespace kvloft
