#include "common/fair_limiter.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/mutex.h"

namespace kvloft {

struct FairLimiter::State {
  uint64_t HeldBy(absl::string_view owner) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const auto found = held.find(owner);
    return found == held.end() ? 0 : found->second;
  }

  void Release(const std::string& owner, uint64_t amount) {
    MutexLock lock(mutex);
    total -= amount;
    held[owner] -= amount;
    if (held[owner] == 0) held.erase(owner);
  }

  Mutex mutex;
  absl::flat_hash_map<std::string, uint64_t> held ABSL_GUARDED_BY(mutex);
  uint64_t total ABSL_GUARDED_BY(mutex) = 0;
};

class FairLimiter::Grant {
 public:
  Grant(std::shared_ptr<State> state, absl::string_view owner, uint64_t amount)
      : state_(std::move(state)), owner_(owner), amount_(amount) {}
  Grant(const Grant&) = delete;
  Grant& operator=(const Grant&) = delete;
  ~Grant() { state_->Release(owner_, amount_); }

 private:
  const std::shared_ptr<State> state_;
  const std::string owner_;
  const uint64_t amount_;
};

FairLimiter::FairLimiter(uint64_t limit, std::string what, std::string remedy)
    : limit_(limit),
      what_(std::move(what)),
      remedy_(std::move(remedy)),
      state_(std::make_shared<State>()) {}

absl::StatusOr<FairLimiter::Permit> FairLimiter::Take(absl::string_view owner, uint64_t amount) {
  MutexLock lock(state_->mutex);
  const uint64_t held = state_->HeldBy(owner);
  const uint64_t limit = limit_;
  const bool fits_alone = held <= limit && amount <= limit - held;
  if (!fits_alone || (state_->total - held) / 2 > limit - held - amount) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", limit, " ", what_, " is reached",
                     fits_alone ? ", counting half of what others hold; " : "; ", remedy_));
  }
  state_->held[owner] += amount;
  state_->total += amount;
  return std::make_shared<const Grant>(state_, owner, amount);
}

uint64_t FairLimiter::HeldBy(absl::string_view owner) const {
  MutexLock lock(state_->mutex);
  return state_->HeldBy(owner);
}

}  // namespace kvloft
