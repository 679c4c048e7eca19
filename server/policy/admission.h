// Decides which prompts one tier is sent, by whether what it was offered is asked for again.
// Not thread-safe. docs/admission.md has the rules in words.
//
// Each scope, such as a namespace, runs up a debt with the bytes that it offers, and pays it off
// many times over with those that come back, whether they were written or not. A scope that is too
// deep in debt has only a sample of its prompts written, and the chunks that have come back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/policy/ghost_table.h"
#include "server/policy/write_budget.h"

namespace kvloft {

struct AdmissionOptions {
  bool admit_all = false;
  std::optional<uint64_t> budget_bytes_per_day;
  uint64_t capacity_bytes = 0;
  // Of the largest tier above it, the pool included. Nothing is read here until that overflows.
  uint64_t above_bytes = 0;
};

struct AdmissionState {
  uint64_t reduced_scopes = 0;  // Those that have only a sample written.
  std::optional<double> allowance_bytes;
};

class Admission {
 public:
  struct Chunk {
    uint64_t hash = 0;
    uint32_t size_bytes = 0;
    uint32_t position = 0;  // In its chain.
  };
  // The chunks of one prompt that the tier lacks, head first.
  struct Offer {
    uint64_t scope = 0;
    uint32_t request = 0;  // See Access.
    absl::Span<const Chunk> chunks;
    bool promised = false;  // Its client has said that it will be read.
  };
  // The chunks of one prompt that an engine lacks, by who would serve them.
  struct Lookup {
    uint64_t scope = 0;
    bool new_request = false;
    absl::Span<const Chunk> above;   // The pool or an earlier tier.
    absl::Span<const Chunk> here;    // This tier, whoever wrote them.
    absl::Span<const Chunk> others;  // A later tier, or none.
  };
  struct Verdict {
    size_t admitted = 0;  // Leading chunks.
    // Of the others, those that it has not declined before.
    size_t unread = 0;
    size_t over_budget = 0;
  };

  Admission(const AdmissionOptions& options, absl::Time now);

  Verdict Judge(const Offer& offer, absl::Time now);
  // A chunk counts once, however often it is looked up.
  void NoteLookup(const Lookup& lookup);
  // Other daemons have read so much of what this one wrote, in whichever scope. All share it.
  void NoteReadElsewhere(uint64_t size_bytes);
  // See AdmissionOptions.
  void SetSizes(uint64_t capacity_bytes, uint64_t above_bytes) {
    options_.capacity_bytes = capacity_bytes;
    options_.above_bytes = above_bytes;
  }

  AdmissionState State(absl::Time now) const;

 private:
  struct Scope {
    double debt_bytes = 0;
    uint64_t prompts = 0;
    uint64_t lookups = 0;
    uint64_t last_use = 0;
    uint32_t last_request = 0;
    bool has_declined = false;
  };

  Scope& ScopeOf(uint64_t scope);
  double PatienceBytes(const Scope& scope) const;
  bool Reduced(const Scope& scope) const;
  size_t Deserving(const Scope& scope, const Offer& offer) const;
  void Credit(Scope& scope, double size_bytes) const;

  AdmissionOptions options_;
  std::optional<WriteBudget> budget_;
  GhostTable history_;
  absl::flat_hash_map<uint64_t, Scope> scopes_;
  uint64_t uses_ = 0;
};

}  // namespace kvloft
