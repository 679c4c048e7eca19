// Whose a chunk is and when it was stored, which is what purges, the TTL and quotas go by. Every
// tier stores the origin with the chunk, and a copy keeps that of the original. Only the generation
// is translated, for a place whose ledger differs.
#pragma once

#include <cstdint>
#include <type_traits>

#include "absl/strings/string_view.h"

namespace kvloft {

// Stands for the name of a tenant or of a namespace. It is the same everywhere, and never 0.
using NameTag = uint64_t;
NameTag TagOf(absl::string_view name);

// Which of the purges that cover a chunk its writer knew of. See PurgeLedger.
struct Generation {
  uint32_t era = 0;
  uint32_t purges = 0;
  uint32_t digest = 0;

  friend bool operator==(const Generation&, const Generation&) = default;
};

struct Origin {
  NameTag tenant = 0;
  NameTag name = 0;  // Of the namespace, whatever its fingerprint.
  Generation generation;
  uint32_t stored_at_seconds = 0;  // Since 1970.

  friend bool operator==(const Origin&, const Origin&) = default;
};
static_assert(sizeof(Origin) == 32 && std::has_unique_object_representations_v<Origin>);

enum class Liveness : uint8_t {
  kLive,
  // Never to be served again, and to be erased.
  kPurged,
  kExpired,
  // Its writer knew other purges or another time. It is not served, but it may be live for other
  // daemons, so a shared tier leaves it alone.
  kAhead,
  // Its age rules it out, but only by a clock that has just been set and may be corrected again. It
  // is not served, and no tier erases it yet.
  kClockInDoubt,
};

}  // namespace kvloft
