// A limit that no one party can use up. Any thread may call it.
//
// A party, such as a tenant, may hold the limit less half of what the others hold. Alone it gets
// all of it, beside one that has all of it still half, and together they stay under twice the
// limit.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

class FairLimiter {
 public:
  // Gives its amount back when the last copy is gone. It may outlive the FairLimiter.
  using Permit = std::shared_ptr<const void>;

  // A refusal reads "the limit of <limit> <what> is reached; <remedy>".
  FairLimiter(uint64_t limit, std::string what, std::string remedy);

  // ResourceExhausted if the party may not hold that much more.
  absl::StatusOr<Permit> Take(absl::string_view party, uint64_t amount = 1);
  uint64_t HeldBy(absl::string_view party) const;
  // Claims beyond a lowered limit stay.
  void SetLimit(uint64_t limit) { limit_ = limit; }

 private:
  struct Books;

  std::atomic<uint64_t> limit_;
  const std::string what_;
  const std::string remedy_;
  const std::shared_ptr<Books> books_;
};

// The same object, which keeps `claims` for as long as it exists.
template <typename T, typename... Claims>
std::shared_ptr<T> WithPermits(std::shared_ptr<T> object, Claims... claims) {
  T* const pointer = object.get();
  return {pointer, [object = std::move(object), ... claims = std::move(claims)](T*) mutable {
            object = nullptr;
            ((claims = nullptr), ...);
          }};
}

}  // namespace kvloft
