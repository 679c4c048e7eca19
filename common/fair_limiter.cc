#include "common/fair_limiter.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/mutex.h"

namespace kvloft {

struct FairLimiter::Books {
  uint64_t HeldBy(absl::string_view party) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const auto found = held.find(party);
    return found == held.end() ? 0 : found->second;
  }

  void GiveBack(const std::string& party, uint64_t amount) {
    MutexLock lock(mutex);
    total -= amount;
    held[party] -= amount;
    if (held[party] == 0) held.erase(party);
  }

  Mutex mutex;
  absl::flat_hash_map<std::string, uint64_t> held ABSL_GUARDED_BY(mutex);
  uint64_t total ABSL_GUARDED_BY(mutex) = 0;
};

FairLimiter::FairLimiter(uint64_t limit, std::string what, std::string remedy)
    : limit_(limit),
      what_(std::move(what)),
      remedy_(std::move(remedy)),
      books_(std::make_shared<Books>()) {}

absl::StatusOr<FairLimiter::Permit> FairLimiter::Take(absl::string_view party, uint64_t amount) {
  MutexLock lock(books_->mutex);
  const uint64_t held = books_->HeldBy(party);
  const uint64_t limit = limit_;
  const bool fits_alone = held <= limit && amount <= limit - held;
  if (!fits_alone || (books_->total - held) / 2 > limit - held - amount) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", limit, " ", what_, " is reached",
                     fits_alone ? ", counting half of what others hold; " : "; ", remedy_));
  }
  books_->held[party] += amount;
  books_->total += amount;
  return Permit(books_.get(), [books = books_, party = std::string(party), amount](const void*) {
    books->GiveBack(party, amount);
  });
}

uint64_t FairLimiter::HeldBy(absl::string_view party) const {
  MutexLock lock(books_->mutex);
  return books_->HeldBy(party);
}

}  // namespace kvloft
