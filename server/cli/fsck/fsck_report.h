// Gathers what `kvloft fsck` finds in one tier, and shows its progress on a terminal.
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
  absl::Status status;  // Not OK if the tier could not be checked to the end.
  uint64_t intact_chunks = 0;
  uint64_t intact_bytes = 0;
  uint64_t damaged = 0;
  // Only the first of each.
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
// One line.
std::string FindingsJson(const std::vector<TierCheck>& tiers);

}  // namespace kvloft
