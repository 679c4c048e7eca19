#include "tests/policy/simulated_serving.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "server/policy/restore_choice.h"

namespace kvloft {
namespace {

constexpr uint64_t kChunkBytes = 5'000'000;
constexpr int kReadsAtOnce = 16;
constexpr uint64_t kWindowBytes = 64 << 20;
constexpr uint32_t kWindowChunks = kWindowBytes / kChunkBytes + 1;
constexpr uint32_t kProbeChunks = 6;
constexpr uint32_t kNewTokens = 200;
constexpr PrefillCost kPrefill{.seconds_per_token = 150e-6, .seconds_per_token_pair = 5e-9};
// How the vLLM connector remembers that the engine was busy.
constexpr double kBusySeconds = 10;
constexpr double kArrivalWeight = 1.0 / 16;

struct Request {
  double arrival = 0;
  uint32_t tokens = 0;
  uint32_t held_chunks = 0;
  uint32_t restored_chunks = 0;
  uint32_t asked_chunks = 0;
  uint32_t arrived_chunks = 0;
};

double Uniform(std::mt19937_64& random) { return static_cast<double>(random() >> 11) * 0x1p-53; }

std::vector<Request> RequestsOf(const Serving& serving) {
  std::mt19937_64 random(serving.seed);
  std::vector<Request> requests(serving.requests);
  double work = 0;
  for (Request& request : requests) {
    const uint32_t least = random() % 2 == 0 ? 256 : 4096;
    request.tokens = least + random() % (3 * least);
    if (random() % 5 > 0)
      request.held_chunks = (request.tokens - kNewTokens) / serving.chunk_tokens;
    work += kPrefill.Seconds(0, request.tokens);
  }
  double arrival = 0;
  for (Request& request : requests) {
    arrival -= std::log(1 - Uniform(random)) * work / serving.requests / serving.load;
    request.arrival = arrival;
  }
  return requests;
}

class SimulatedEngine {
 public:
  SimulatedEngine(const Serving& serving, Restore restore)
      : serving_(serving), restore_(restore), requests_(RequestsOf(serving)) {}

  double Run() {
    for (Request& request : requests_) At(request.arrival, [&] { Arrive(request); });
    while (!events_.empty()) {
      auto event = events_.extract(events_.begin());
      const double fade = std::exp((now_ - event.key()) / kBusySeconds);
      busy_share_ = std::lerp(computing_ ? 1.0 : 0.0, busy_share_, fade);
      now_ = event.key();
      event.mapped()();
    }
    return total_ttft_ / serving_.requests;
  }

 private:
  absl::Time Now() const { return absl::UnixEpoch() + absl::Seconds(now_); }
  void At(double time, std::function<void()> event) { events_.emplace(time, std::move(event)); }

  void Arrive(Request& request) {
    found_busy_share_ = std::lerp(found_busy_share_, computing_ ? 1.0 : 0.0, kArrivalWeight);
    if (restore_ == Restore::kAlways) request.restored_chunks = request.held_chunks;
    if (restore_ == Restore::kAuto) request.restored_chunks = Choose(request.held_chunks);
    queued_bytes_ += request.restored_chunks * kChunkBytes;
    Load(request);
  }

  uint32_t Choose(uint32_t held) {
    std::vector<uint32_t> boundaries(held);
    std::iota(boundaries.begin(), boundaries.end(), 1);
    std::vector<ChunkToRead> chunks(held, {.size_bytes = kChunkBytes});
    for (uint32_t position = 0; position < held; ++position) chunks[position].position = position;
    TierToRead tier{meter_.Speed(Now()), kWindowBytes, 256};
    tier.speed.queued_bytes = queued_bytes_;
    PrefillCost prefill = kPrefill;
    prefill.waiting_requests = ready_.size() + (computing_ ? 1 : 0);
    prefill.busy_share = std::min(busy_share_, found_busy_share_);
    const uint32_t end =
        ChooseRestore({0, serving_.chunk_tokens, boundaries, chunks, {&tier, 1}}, prefill);
    if (end == 0 && held > 0 && meter_.TakeProbe(Now())) {
      for (uint32_t i = std::min(held, kProbeChunks); i > 0; --i) {
        queued_bytes_ += kChunkBytes;
        Read([] {});
      }
    }
    return end;
  }

  void Load(Request& request) {
    if (request.arrived_chunks == request.restored_chunks) {
      ready_.insert(&request);
      return Compute();
    }
    const uint32_t end = std::min(request.restored_chunks, request.arrived_chunks + kWindowChunks);
    for (; request.asked_chunks < end; ++request.asked_chunks) {
      Read([this, &request] {
        ++request.arrived_chunks;
        Load(request);
      });
    }
  }

  void Read(std::function<void()> done) {
    reads_.emplace_back([this, read = meter_.Begin(kChunkBytes, Now()), done = std::move(done)] {
      meter_.End(read, true, Now());
      queued_bytes_ -= kChunkBytes;
      --reading_;
      StartReads();
      done();
    });
    StartReads();
  }

  void StartReads() {
    for (; !reads_.empty() && reading_ < kReadsAtOnce; reads_.pop_front(), ++reading_) {
      At(now_ + absl::ToDoubleSeconds(serving_.read_time) * (0.5 + Uniform(random_)),
         std::move(reads_.front()));
    }
  }

  void Compute() {
    if (computing_ || ready_.empty()) return;
    const Request& request = *ready_.extract(ready_.begin()).value();
    computing_ = true;
    const uint32_t restored_tokens = request.restored_chunks * serving_.chunk_tokens;
    At(now_ + kPrefill.Seconds(restored_tokens, request.tokens), [this, &request] {
      total_ttft_ += now_ - request.arrival;
      computing_ = false;
      Compute();
    });
  }

  const Serving serving_;
  const Restore restore_;
  std::vector<Request> requests_;  // Oldest first.
  std::mt19937_64 random_{serving_.seed + 1};
  std::multimap<double, std::function<void()>> events_;
  double now_ = 0;
  double total_ttft_ = 0;

  ReadMeter meter_;
  std::deque<std::function<void()>> reads_;
  int reading_ = 0;
  uint64_t queued_bytes_ = 0;

  std::set<const Request*> ready_;
  bool computing_ = false;
  double busy_share_ = 0;
  double found_busy_share_ = 0;
};

}  // namespace

absl::Duration MeanTtft(const Serving& serving, Restore restore) {
  return absl::Seconds(SimulatedEngine(serving, restore).Run());
}

}  // namespace kvloft
