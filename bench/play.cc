#include "bench/play.h"

#include <algorithm>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "common/mutex.h"
#include "common/status.h"
#include "workload/completions.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

constexpr size_t kMaxInFlight = 256;
constexpr double kSpoilingQueuedShare = 0.2;
constexpr double kSpoilingWarmShare = 0.01;

// The times are measured from the start of the run.
struct Answer {
  absl::Duration due;
  absl::Duration first_token;
  std::optional<uint64_t> cached_tokens;
};

uint64_t FreshSeed() {
  std::random_device random;
  return ChainHash(random(), random());
}

// Equal prefixes in the trace give equal tokens. The remaining tokens are unique to the request.
std::vector<uint32_t> PromptOf(const TraceRequest& request, uint64_t number, uint64_t seed) {
  std::vector<uint32_t> prompt;
  for (const uint64_t hash : HashesOf(request)) {
    AppendRandomTokens(ChainHash(seed, hash), kTraceChunkTokens, prompt);
  }
  AppendRandomTokens(ChainHash(~seed, number),
                     std::max<uint64_t>(request.input_tokens, 1) - prompt.size(), prompt);
  return prompt;
}

uint64_t OutputTokens(const TraceRequest& request, const PlayOptions& options) {
  return std::clamp<uint64_t>(request.output_tokens, 1, options.max_output_tokens);
}

class Playback {
 public:
  Playback(const CompletionServer& server, absl::Span<const TraceRequest> trace,
           const PlayOptions& options, const char* label)
      : server_(server),
        trace_(trace),
        options_(options),
        progress_(label, trace.size()),
        answers_(trace.size()) {}

  // Request n is due after n gaps. It is sent then, or as soon as one of the threads is free.
  absl::StatusOr<std::vector<Answer>> Send(uint64_t seed, absl::Duration gap, size_t threads) {
    {
      std::vector<std::jthread> senders;
      for (size_t i = 0; i < std::min(threads, trace_.size()); ++i) {
        senders.emplace_back([&] {
          while (const std::optional<size_t> number = NextWhenDue(gap)) SendOne(*number, seed, gap);
        });
      }
    }
    MutexLock lock(mutex_);
    KVLOFT_RETURN_IF_ERROR(status_);
    return answers_;
  }

 private:
  std::optional<size_t> NextWhenDue(absl::Duration gap) {
    MutexLock lock(mutex_);
    if (next_ == trace_.size()) return std::nullopt;
    const size_t number = next_++;
    while (status_.ok() && clock_.elapsed() < number * gap) {
      failed_.WaitFor(mutex_, number * gap - clock_.elapsed());
    }
    return status_.ok() ? std::optional(number) : std::nullopt;
  }

  void SendOne(size_t number, uint64_t seed, absl::Duration gap) {
    const std::vector<uint32_t> prompt = PromptOf(trace_[number], number, seed);
    const absl::Duration sent = clock_.elapsed();
    const absl::StatusOr<Completion> completion =
        server_.Complete(prompt, OutputTokens(trace_[number], options_));
    MutexLock lock(mutex_);
    if (!completion.ok()) {
      status_.Update(WithContext(absl::StrCat("request ", number + 1), completion.status()));
      return failed_.SignalAll();
    }
    answers_[number] = {number * gap, sent + completion->first_token, completion->cached_tokens};
    progress_.Show(++done_);
  }

  const CompletionServer& server_;
  const absl::Span<const TraceRequest> trace_;
  const PlayOptions& options_;
  const Stopwatch clock_;
  Mutex mutex_;
  CondVar failed_;
  ProgressBar progress_ ABSL_GUARDED_BY(mutex_);
  std::vector<Answer> answers_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

absl::Status CheckLengths(absl::Span<const TraceRequest> trace, const PlayOptions& options,
                          std::optional<uint64_t> max_tokens) {
  for (size_t i = 0; max_tokens && i < trace.size(); ++i) {
    const uint64_t tokens = trace[i].input_tokens + OutputTokens(trace[i], options);
    if (tokens <= *max_tokens) continue;
    return InvalidArgument("request ", i + 1, " has ", tokens, " tokens with its answer, and the ",
                           "server takes ", *max_tokens,
                           "; leave it out of the trace, or lower --max-output-tokens");
  }
  return absl::OkStatus();
}

absl::StatusOr<double> MeasureServiceRate(const CompletionServer& server,
                                          absl::Span<const TraceRequest> trace,
                                          const PlayOptions& options) {
  trace = trace.subspan(0, options.sample_requests);
  const Stopwatch sampling;
  KVLOFT_RETURN_IF_ERROR(Playback(server, trace, options, "Measuring the service rate")
                             .Send(FreshSeed(), absl::ZeroDuration(), options.sample_concurrency)
                             .status());
  return static_cast<double>(trace.size()) / absl::ToDoubleSeconds(sampling.elapsed());
}

void AddTimes(const std::vector<Answer>& answers, PlayResult& result) {
  std::vector<double> seconds;
  absl::Duration total;
  absl::Duration queued;
  absl::Duration busy_until;
  for (const Answer& answer : answers) {
    seconds.push_back(absl::ToDoubleSeconds(answer.first_token - answer.due));
    total += answer.first_token - answer.due;
    queued += std::clamp(busy_until, answer.due, answer.first_token) - answer.due;
    busy_until = std::max(busy_until, answer.first_token);
  }
  std::ranges::sort(seconds);
  result.mean_ttft_seconds = absl::ToDoubleSeconds(total / answers.size());
  result.p50_ttft_seconds = seconds[seconds.size() / 2];
  result.p99_ttft_seconds = seconds[seconds.size() * 99 / 100];
  result.queued_share = absl::FDivDuration(queued, total);
  if (result.queued_share <= kSpoilingQueuedShare) return;
  result.warnings.push_back(absl::StrFormat(
      "queueing: %.0f%% of the time to first token was spent behind earlier requests, which hides "
      "what a cache saves; lower --load",
      100 * result.queued_share));
}

void AddHits(absl::Span<const TraceRequest> trace, const std::vector<Answer>& answers,
             PlayResult& result) {
  if (std::ranges::none_of(answers, [](const Answer& a) { return a.cached_tokens.has_value(); })) {
    result.warnings.emplace_back(
        "the server reported no cached tokens, so the hit rate is unknown; start vLLM with "
        "--enable-prompt-tokens-details, or SGLang with --enable-cache-report");
    return;
  }
  const std::vector<Reuse> reuse = FindReuse(trace);
  uint64_t cached = 0;
  uint64_t unexplained = 0;
  for (size_t i = 0; i < trace.size(); ++i) {
    const uint64_t found = answers[i].cached_tokens.value_or(0);
    cached += found;
    unexplained += found - std::min(found, uint64_t{reuse[i].chunks} * kTraceChunkTokens);
  }
  const double tokens = std::max<double>(result.input_tokens, 1);
  result.hit_rate = cached / tokens;
  if (unexplained <= kSpoilingWarmShare * tokens) return;
  result.warnings.push_back(absl::StrFormat(
      "warm cache: %.0f%% of the tokens hit although no earlier request of this run had them; "
      "empty the caches, or leave out --seed",
      100 * unexplained / tokens));
}

}  // namespace

absl::StatusOr<PlayResult> Play(absl::Span<const TraceRequest> trace, const PlayOptions& options) {
  KVLOFT_ASSIGN_OR_RETURN(const CompletionServer server,
                          CompletionServer::Connect(options.server, options.served_model));
  KVLOFT_RETURN_IF_ERROR(CheckLengths(trace, options, server.max_tokens()));
  PlayResult result{.requests = trace.size()};
  for (const TraceRequest& request : trace) result.input_tokens += request.input_tokens;
  KVLOFT_ASSIGN_OR_RETURN(result.service_rate, options.service_rate
                                                   ? absl::StatusOr<double>(*options.service_rate)
                                                   : MeasureServiceRate(server, trace, options));
  result.rate = options.load * result.service_rate;
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                          Playback(server, trace, options, "Playing")
                              .Send(options.seed > 0 ? options.seed : FreshSeed(),
                                    absl::Seconds(1 / result.rate), kMaxInFlight));
  AddTimes(answers, result);
  AddHits(trace, answers, result);
  return result;
}

}  // namespace kvloft::bench
