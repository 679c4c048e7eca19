// A counting semaphore that never waits, and that no one owner can use up. Any thread may call it.
//
// An owner, such as a tenant, may hold the limit less half of what the others hold. Alone it gets
// the whole limit. Beside an owner that has the whole limit it still gets half, and all owners
// together stay under twice the limit.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

class FairLimiter {
 public:
  class Grant;
  // Returns its amount to the limiter when the last copy is gone. It may outlive the limiter.
  using Permit = std::shared_ptr<const Grant>;

  // A refusal reads "the limit of <limit> <what> is reached; <remedy>".
  FairLimiter(uint64_t limit, std::string what, std::string remedy);

  // ResourceExhausted if the owner may not hold that much more.
  absl::StatusOr<Permit> Take(absl::string_view owner, uint64_t amount = 1);
  uint64_t HeldBy(absl::string_view owner) const;
  // Lowering the limit revokes no permit.
  void SetLimit(uint64_t limit) { limit_ = limit; }

 private:
  struct State;

  std::atomic<uint64_t> limit_;
  const std::string what_;
  const std::string remedy_;
  const std::shared_ptr<State> state_;
};

// Returns a pointer to the same object that also holds `permits` for as long as it exists.
template <typename T, typename... Permits>
std::shared_ptr<T> WithPermits(std::shared_ptr<T> object, Permits... permits) {
  T* const pointer = object.get();
  return {pointer, [object = std::move(object), ... permits = std::move(permits)](T*) mutable {
            object = nullptr;
            ((permits = nullptr), ...);
          }};
}

}  // namespace kvloft
