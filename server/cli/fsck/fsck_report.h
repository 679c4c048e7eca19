// Collects what `kvloft fsck` finds in one tier, and shows progress on a terminal. Any thread may
// call an Inspector.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "server/core/inspection.h"
#include "workload/progress.h"

namespace kvloft {

struct TierCheck {
  struct Damage {
    std::string file;
    std::string what;
  };

  std::string name;
  std::string type;
  absl::Status status;  // It is an error if the tier could not be checked to the end.
  uint64_t intact_chunks = 0;
  uint64_t intact_bytes = 0;
  uint64_t damaged = 0;
  // These two lists are cut off at a fixed length.
  std::vector<Damage> damage;
  std::vector<std::string> notes;
};

class Inspector final : public Inspection {
 public:
  Inspector(std::string name, std::string type) : findings_{std::move(name), std::move(type)} {}

  void Expect(uint64_t size_bytes) override;
  void Intact(uint64_t size_bytes) override;
  void Damaged(const std::string& file, const std::string& what) override;
  void Note(const std::string& text) override;

  TierCheck Finish(absl::Status status);

 private:
  Mutex mutex_;
  TierCheck findings_ ABSL_GUARDED_BY(mutex_);
  uint64_t expected_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<ProgressBar> progress_ ABSL_GUARDED_BY(mutex_);
};

std::string FindingsText(const TierCheck& findings);
// Returns one line of JSON.
std::string FindingsJson(const std::vector<TierCheck>& tiers);

}  // namespace kvloft
