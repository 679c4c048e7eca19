#include "server/transfer/host_copy.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "common/streaming_copy.h"

namespace kvloft {
namespace {

class HostCopy : public std::enable_shared_from_this<HostCopy> {
 public:
  HostCopy(ThreadPool& workers, std::vector<HostMove> moves, EngineMemory::Show show,
           EngineMemory::Done done)
      : workers_(workers),
        moves_(std::move(moves)),
        show_(std::move(show)),
        done_(std::move(done)) {
    starts_.reserve(moves_.size());
    for (const HostMove& move : moves_) {
      starts_.push_back(size_bytes_);
      size_bytes_ += move.size_bytes;
    }
    unfinished_ = steps_ = std::max<uint64_t>(size_bytes_ / kHostStepBytes, 1);
  }

  EngineMemory::Step Start(CopyThreads allowed) {
    const uint64_t threads = allowed == CopyThreads::kOne ? 1 : workers_.threads();
    for (uint64_t i = 1; i < std::min(threads, steps_); ++i) workers_.Post(NextStep());
    return NextStep();
  }

 private:
  EngineMemory::Step NextStep() {
    return [self = shared_from_this()] { self->Step(); };
  }

  void Step() {
    const uint64_t step = next_++;
    if (step >= steps_) return;
    CopyBetween(StartOf(step), StartOf(step + 1));
    FinishStreamingCopies();
    if (--unfinished_ == 0) {
      show_ = nullptr;
      std::exchange(done_, nullptr)(absl::OkStatus());
    } else if (next_ < steps_) {
      workers_.Post(NextStep());
    }
  }

  // Steps start on page boundaries, so that they never split an aligned move within a cache line.
  uint64_t StartOf(uint64_t step) const {
    constexpr uint64_t kAlignmentBytes = 4 * kKiB;
    if (step == steps_) return size_bytes_;
    return size_bytes_ / steps_ * step / kAlignmentBytes * kAlignmentBytes;
  }

  void CopyBetween(uint64_t at, uint64_t end) {
    for (auto index = std::ranges::upper_bound(starts_, at) - starts_.begin() - 1; at < end;
         ++index) {
      const HostMove& move = moves_[index];
      const uint64_t skipped_bytes = at - starts_[index];
      const uint64_t size_bytes = std::min(move.size_bytes - skipped_bytes, end - at);
      if (show_ != nullptr) {
        StreamingCopy(move.to + skipped_bytes, move.from + skipped_bytes, size_bytes,
                      [this](ConstBytes bytes) { show_(bytes); });
      } else {
        StreamingCopy(move.to + skipped_bytes, move.from + skipped_bytes, size_bytes);
      }
      at += size_bytes;
    }
  }

  ThreadPool& workers_;
  const std::vector<HostMove> moves_;
  std::vector<uint64_t> starts_;  // The offset of each move within all the moves laid end to end.
  uint64_t size_bytes_ = 0;
  uint64_t steps_ = 0;
  EngineMemory::Show show_;
  EngineMemory::Done done_;
  std::atomic<uint64_t> next_ = 0;
  std::atomic<uint64_t> unfinished_;
};

}  // namespace

EngineMemory::Step StartHostCopy(ThreadPool& workers, std::vector<HostMove> moves,
                                 CopyThreads threads, EngineMemory::Show show,
                                 EngineMemory::Done done) {
  return std::make_shared<HostCopy>(workers, std::move(moves), std::move(show), std::move(done))
      ->Start(threads);
}

}  // namespace kvloft
