// What a kind of secondary tier tells the daemon about itself: its keys, and how to open and check
// it. See "Adding a tier type" in docs/internals/tiers.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/tiers/tier_config.h"
#include "server/tiers/tier_traits.h"

namespace kvloft {

class Inspection;
class Tier;

// A key that one type has, beside those that all have.
struct TierKey {
  enum class Kind {
    kText,
    kFolder,  // Made absolute. No other tier may have it.
    kDuration,
    kCount,   // A whole number from 1.
    kChoice,  // One of the words of `value`, which has "|" between them.
  };

  std::string name;  // Lower case, with hyphens.
  Kind kind = Kind::kText;
  std::string value;  // For --help, such as "FOLDER".
  std::string meaning;
  bool repeats = false;
  // Makes the key a required one, and ends the error "KEY is missing; ...".
  std::string if_missing;
};

struct TierType {
  std::string name;
  std::string summary;  // For --help.
  std::vector<TierKey> keys;
  TierTraits traits;
  // For --help: what `size` means, and its default. A type that stores nothing has no `size`.
  std::string size_meaning;
  // The default of `timeout`.
  absl::Duration timeout;

  // Judges what the keys' kinds cannot, with no I/O. Errors start with the key. May be null.
  absl::Status (*validate)(const TierConfig& config) = nullptr;
  // Must not wait for the network, which is for Tier::Probe to try. InvalidArgument if the settings
  // cannot work, AlreadyExists if another daemon has the storage. While the call hangs, the daemon
  // serves without the tier.
  absl::StatusOr<std::unique_ptr<Tier>> (*open)(const TierConfig& config) = nullptr;
  // For `kvloft fsck`: verifies all that is stored and changes nothing, also beside a daemon. Fails
  // only if it cannot look. Null for a type that stores nothing.
  absl::Status (*inspect)(const TierConfig& config, Inspection& inspection) = nullptr;
  // For `kvloft fsck FOLDER`: whether that is the `path` of such a tier. May be null.
  bool (*recognise)(const std::string& folder) = nullptr;
  // For `kvloft doctor`: whether `open` would take what lies in one `path`. It changes nothing.
  // Null for a type that takes any folder.
  absl::Status (*check_folder)(const std::string& folder) = nullptr;
};

absl::Span<const TierType> TierTypes();

}  // namespace kvloft
