// Tells the log of each purge: where it came from, and later what it has removed. One thread at a
// time may call it, and any thread RecordName.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "common/mutex.h"
#include "server/core/purge_ledger.h"

namespace kvloft {

class PurgeLog {
 public:
  // Each tier's name, with the chunks that purges have ended there since the start.
  using Counts = std::vector<std::pair<std::string, uint64_t>>;

  // A ledger has only the tags of names, so the log knows those that it has been told.
  void RecordName(absl::string_view name);

  // `source` completes "purge ID of SCOPE ...", such as "comes from the peer at ADDRESS". `before`
  // was read before the purges took effect.
  void Begin(absl::Span<const PurgeRecord> purges, absl::string_view source, Counts before);
  bool under_way() const { return before_.has_value(); }
  // Once every tier has erased what has begun, or failed to.
  void End(const Counts& after);

 private:
  std::string Describe(absl::string_view kind, NameTag tag) const;

  mutable Mutex mutex_;
  absl::flat_hash_map<NameTag, std::string> names_ ABSL_GUARDED_BY(mutex_);
  std::optional<Counts> before_;
  std::string first_id_;
  uint64_t purges_ = 0;
};

}  // namespace kvloft
