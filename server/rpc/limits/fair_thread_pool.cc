#include "server/rpc/limits/fair_thread_pool.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

constexpr uint64_t kMaxTasks = 1024;

}  // namespace

FairThreadPool::FairThreadPool(const std::string& name, int threads, const std::string& what)
    : places_(kMaxTasks, what + " under way", "try again"), workers_(name, threads) {}

void FairThreadPool::Post(const std::string& party, Task task) {
  absl::StatusOr<FairLimiter::Permit> place = places_.Take(party);
  if (!place.ok()) return task(place.status());
  MutexLock lock(mutex_);
  Line& line = lines_[party];
  line.waiting.push_back({std::move(task), *std::move(place)});
  if (line.turns == std::max(workers_.threads() / 2, 1)) return;
  ++line.turns;
  workers_.Post([this, party] { TakeTurn(party); });
}

void FairThreadPool::TakeTurn(const std::string& party) {
  Waiting next;
  {
    MutexLock lock(mutex_);
    Line& line = lines_[party];
    if (line.waiting.empty()) {
      if (--line.turns == 0) lines_.erase(party);
      return;
    }
    next = std::move(line.waiting.front());
    line.waiting.pop_front();
  }
  next.task(absl::OkStatus());
  workers_.Post([this, party] { TakeTurn(party); });
}

}  // namespace kvloft
