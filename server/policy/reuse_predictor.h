// Follows conversations through their key chains, and learns which will come back, and when. It
// sees every request and no eviction, so one forecaster serves all tiers. Not thread-safe.
//
// A chain is given as one hash for each position, head first.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "common/memory_budget.h"
#include "server/policy/forecast.h"
#include "server/policy/ghost_table.h"
#include "server/policy/lru.h"
#include "server/policy/reuse_hazard_rates.h"

namespace kvloft {

// What came of the latest store that offered a key.
enum class Fate : uint8_t { kNeverOffered, kStored, kDeclined, kFailed, kDamaged };
inline constexpr size_t kFates = 5;

class ReusePredictor {
 public:
  using Keys = absl::Span<const uint64_t>;

  // Makes the history long enough for a tier of this many chunks.
  void Cover(uint64_t chunks);

  // A new request looks the chain up.
  Access Begin(Keys keys);
  // A store. It belongs to the request whose chain it repeats, begins or extends, if there is one.
  Access Continue(Keys keys);
  // The latest request that used the chain. Learns nothing.
  Access Recall(Keys keys) const;

  // For keys that Begin or Continue has seen.
  void SetFate(Keys keys, Fate fate);
  Fate FateOf(uint64_t key) const;

 private:
  // Consecutive keys of one request, for as long as some have not been used again.
  struct Wait {
    double weight() const { return double{key_weight} * keys_left; }

    LruLink<Wait> link;
    Tick since = 0;
    uint32_t number = 0;  // In `waits_`.
    uint32_t request = 0;
    uint32_t end = 0;          // The position after its last key.
    uint32_t matched_end = 0;  // How much of its chain was known before.
    uint32_t keys_left = 0;
    float key_weight = 0;
    float pace = 0;  // The mean pause between its uses, as a logarithm.
    Kind kind = kUnknownKind;
    uint16_t generation = 0;  // Grows when it is dropped with keys left, which still name it.
    uint8_t bin = 0;
    uint8_t turn = 0;
    // 0 for a conversation's own keys. For a shared prefix, how often others have used it lately.
    uint8_t shares = 0;
  };

  // The deepest of a chain's keys that wait together.
  struct Match {
    // Whether the chain is the next turn of the wait's conversation.
    bool GoesOn() const;

    uint32_t begin = 0;
    uint32_t end = 0;
    std::optional<Wait> wait;
    std::optional<Wait> before;  // Of the key before `begin`.
  };

  // 0 if the key is in no wait.
  uint32_t WaitNumberOf(uint64_t key) const;
  Match MatchOf(Keys keys) const;
  Access UseOf(const Match& match) const;

  void Advance();
  void NoteReturns(Keys keys);
  Wait SharedPart(const Match& match);
  Wait OwnPart(const Match& match, uint32_t begin, uint32_t end);
  void Abandon(const Match& match, Access& use);
  float PauseSince(const Wait& wait) const;
  uint8_t PauseLevel(float pause) const;

  bool TryGrowWaits();
  void Open(Wait wait, Keys keys);
  void Enrol(const Wait& wait, Keys keys);
  void Close(Wait& wait);
  void DropOldest();

  GhostTable history_;
  ReuseHazardRates rates_;
  std::deque<Wait> waits_{1};  // Number 0 is never used.
  std::vector<uint32_t> closed_;
  MemoryBudget::Claim waits_memory_;
  std::array<Lru<Wait, &Wait::link>, kAgeBins> by_age_;
  Tick now_ = 0;
  float mean_pause_ = 0;  // Of all conversations, as a logarithm.
  uint32_t pauses_ = 0;
  std::shared_ptr<const Forecast> forecast_;
};

}  // namespace kvloft
