#include "server/policy/arc_order.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/memory_budget.h"
#include "server/policy/shards.h"

namespace kvloft {
namespace {

// A ghost is named by the hash's high bits, because the low bits choose the chunk's drive.
uint32_t TagOf(uint64_t hash) { return hash >> 32; }

// A ghost list: the hashes and sizes of evicted chunks, oldest first. Its growth is charged to the
// process's MemoryBudget as a history.
class GhostList {
 public:
  uint64_t size() const { return size_; }

  void Add(uint32_t hash, uint32_t size) {
    Erase(hash);
    if (queue_.size() == max_ghosts_ && !TryGrow()) DropOldest();
    numbers_.For(hash)[hash] = first_number_ + queue_.size();
    queue_.push_back({hash, size});
    size_ += size;
    ++count_;
  }

  bool Erase(uint32_t hash) {
    auto& numbers = numbers_.For(hash);
    const auto found = numbers.find(hash);
    if (found == numbers.end()) return false;
    size_ -= std::exchange(queue_[found->second - first_number_].size, 0);
    numbers.erase(found);
    --count_;
    return true;
  }

  void TrimTo(uint64_t size) {
    // A removed ghost leaves a tombstone in the queue, so the queue's length needs a bound too.
    // Dropping a live ghost lowers that bound, so one call drops only a drops_left entries for it.
    for (int drops_left = 4;
         size_ > size || (drops_left > 0 && queue_.size() > 4 * count_ + kSpareTombstones);
         --drops_left) {
      DropOldest();
    }
  }

 private:
  static constexpr size_t kSpareTombstones = 65536;
  // The list grows by this many ghosts at a time. The first step is not charged.
  static constexpr size_t kGhostsPerStep = 4096;
  // A ghost is in the queue and in a hash map that may be half empty.
  static constexpr size_t kBytesPerGhost = 32;

  struct Ghost {
    uint32_t hash;
    // It is 0 in a tombstone.
    uint32_t size;
  };

  bool TryGrow() {
    const bool granted =
        MemoryBudget::OfProcess().TryGrowHistory(memory_, kGhostsPerStep * kBytesPerGhost);
    if (granted) max_ghosts_ += kGhostsPerStep;
    return granted;
  }

  void DropOldest() {
    if (queue_.front().size > 0) Erase(queue_.front().hash);
    queue_.pop_front();
    ++first_number_;
  }

  std::deque<Ghost> queue_;
  // Maps a hash to its ghost's sequence number. The queue's front has `first_number_`.
  Shards<absl::flat_hash_map<uint32_t, uint32_t>> numbers_;
  uint32_t first_number_ = 0;
  uint64_t count_ = 0;
  uint64_t size_ = 0;
  size_t max_ghosts_ = kGhostsPerStep;
  MemoryBudget::Claim memory_;
};

// A chunk's `place` is one of these, or else the number of the only request that has used it.
constexpr uint32_t kUntouched = 0;
constexpr uint32_t kFrequent = UINT32_MAX;

constexpr int kMaxTriesInFirstList = 16;

class ArcOrder final : public EvictionOrder {
 public:
  explicit ArcOrder(uint64_t capacity) : capacity_(capacity) {}

  void Add(EvictionNode& chunk, uint64_t hash) override {
    const double recent = std::max<uint64_t>(recent_.ghosts.size(), 1);
    const double frequent = std::max<uint64_t>(frequent_.ghosts.size(), 1);
    chunk.place = kFrequent;
    if (recent_.ghosts.Erase(TagOf(hash))) {
      recent_target_ += chunk.size * std::max(frequent / recent, 1.0);
    } else if (frequent_.ghosts.Erase(TagOf(hash))) {
      recent_target_ -= chunk.size * std::max(recent / frequent, 1.0);
    } else {
      chunk.place = kUntouched;
    }
    recent_target_ = std::clamp<double>(recent_target_, 0, capacity_);
    Link(chunk);
    TrimGhosts();
  }

  void Touch(EvictionNode& chunk, const Access& use, uint32_t /*position*/) override {
    Remove(chunk);
    if (chunk.place != use.request) {
      chunk.place = chunk.place == kUntouched ? use.request : kFrequent;
    }
    Link(chunk);
  }

  // The frequent list does not know when its chunks were used.
  bool Outranks(const EvictionNode& victim, const LastUse& use) const override {
    return victim.place != kFrequent && victim.place > use.request;
  }

  EvictionNode* Victim(InUse in_use) override {
    const bool recent_first = static_cast<double>(recent_.size) > recent_target_;
    EvictionList& first = (recent_first ? recent_ : frequent_).chunks;
    EvictionList& second = (recent_first ? frequent_ : recent_).chunks;
    // A list may hold only the pinned chunks of one long store, which needs a victim for each of
    // its chunks. Scanning the whole list each time would be quadratic, so the first scan is short.
    int tries = kMaxTriesInFirstList;
    EvictionNode* victim =
        first.Victim([&](const EvictionNode& chunk) { return in_use(chunk) && --tries > 0; });
    if (tries == 0 || victim == nullptr) victim = second.Victim(in_use);
    return victim != nullptr ? victim : first.Victim(in_use);
  }

  void Remove(EvictionNode& chunk) override {
    ListOf(chunk).chunks.Remove(chunk);
    ListOf(chunk).size -= chunk.size;
  }

  void Evict(EvictionNode& chunk, uint64_t hash) override {
    Remove(chunk);
    ListOf(chunk).ghosts.Add(TagOf(hash), chunk.size);
  }

 private:
  struct ArcList {
    EvictionList chunks;
    uint64_t size = 0;
    GhostList ghosts;
  };

  ArcList& ListOf(const EvictionNode& chunk) {
    return chunk.place == kFrequent ? frequent_ : recent_;
  }

  void Link(EvictionNode& chunk) {
    ListOf(chunk).chunks.MarkUsed(chunk);
    ListOf(chunk).size += chunk.size;
  }

  void TrimGhosts() {
    const auto saturating_sub = [](uint64_t whole, uint64_t part) {
      return whole - std::min(whole, part);
    };
    recent_.ghosts.TrimTo(saturating_sub(capacity_, recent_.size));
    frequent_.ghosts.TrimTo(
        saturating_sub(2 * capacity_, recent_.size + frequent_.size + recent_.ghosts.size()));
  }

  const uint64_t capacity_;
  ArcList recent_;
  ArcList frequent_;
  // The target size of the recent list, which the paper calls p.
  double recent_target_ = 0;
};

}  // namespace

std::unique_ptr<EvictionOrder> NewArcOrder(uint64_t capacity) {
  return std::make_unique<ArcOrder>(capacity);
}

}  // namespace kvloft
