#include "server/policy/arc_order.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/memory_budget.h"
#include "server/policy/shards.h"

namespace kvloft {
namespace {

// Not the low bits, which choose a chunk's drive.
uint32_t TagOf(uint64_t hash) { return hash >> 32; }

// The hashes of evicted chunks, oldest first.
class Ghosts {
 public:
  uint64_t size() const { return size_; }

  void Add(uint32_t hash, uint32_t size) {
    Take(hash);
    if (queue_.size() == max_ghosts_ && !TryGrow()) DropOldest();
    numbers_.For(hash)[hash] = first_number_ + queue_.size();
    queue_.push_back({hash, size});
    size_ += size;
    ++count_;
  }

  bool Take(uint32_t hash) {
    auto& numbers = numbers_.For(hash);
    const auto found = numbers.find(hash);
    if (found == numbers.end()) return false;
    size_ -= std::exchange(queue_[found->second - first_number_].size, 0);
    numbers.erase(found);
    --count_;
    return true;
  }

  void TrimTo(uint64_t size) {
    // Taken ghosts keep their places in the queue, which must not grow without bound for that.
    // Each live ghost that goes lowers that bound, so only a few go for its sake at a time.
    for (int few = 4; size_ > size || (few > 0 && queue_.size() > 4 * count_ + kSpareGhosts);
         --few) {
      DropOldest();
    }
  }

 private:
  static constexpr size_t kSpareGhosts = 65536;
  // The list grows by this many ghosts at a time. The first step is not charged.
  static constexpr size_t kGhostsPerStep = 4096;
  // A ghost is in the queue and in a hash map that may be half empty.
  static constexpr size_t kBytesPerGhost = 32;

  struct Ghost {
    uint32_t hash;
    uint32_t size;  // 0 once it is taken.
  };

  bool TryGrow() {
    const bool granted =
        MemoryBudget::OfProcess().TryGrowHistory(memory_, kGhostsPerStep * kBytesPerGhost);
    if (granted) max_ghosts_ += kGhostsPerStep;
    return granted;
  }

  void DropOldest() {
    if (queue_.front().size > 0) Take(queue_.front().hash);
    queue_.pop_front();
    ++first_number_;
  }

  std::deque<Ghost> queue_;
  Shards<absl::flat_hash_map<uint32_t, uint32_t>> numbers_;  // By hash.
  uint32_t first_number_ = 0;
  uint64_t count_ = 0;
  uint64_t size_ = 0;
  size_t max_ghosts_ = kGhostsPerStep;
  MemoryBudget::Claim memory_;
};

// A chunk's `place` is the one request that has used it, or one of these.
constexpr uint32_t kUntouched = 0;
constexpr uint32_t kFrequent = UINT32_MAX;

constexpr int kTriesOnTheFirstSide = 16;

class ArcOrder final : public EvictionOrder {
 public:
  explicit ArcOrder(uint64_t capacity) : capacity_(capacity) {}

  void Add(EvictionNode& chunk, uint64_t hash) override {
    const double recent = std::max<uint64_t>(recent_.ghosts.size(), 1);
    const double frequent = std::max<uint64_t>(frequent_.ghosts.size(), 1);
    chunk.place = kFrequent;
    if (recent_.ghosts.Take(TagOf(hash))) {
      recent_target_ += chunk.size * std::max(frequent / recent, 1.0);
    } else if (frequent_.ghosts.Take(TagOf(hash))) {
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

  EvictionNode* Victim(InUse in_use) override {
    const bool recent_first = static_cast<double>(recent_.size) > recent_target_;
    EvictionList& first = (recent_first ? recent_ : frequent_).chunks;
    EvictionList& second = (recent_first ? frequent_ : recent_).chunks;
    // A side may hold nothing but the chunks of one long store, which asks again for each of them.
    int tries = kTriesOnTheFirstSide;
    EvictionNode* victim =
        first.Victim([&](const EvictionNode& chunk) { return in_use(chunk) && --tries > 0; });
    if (tries == 0 || victim == nullptr) victim = second.Victim(in_use);
    return victim != nullptr ? victim : first.Victim(in_use);
  }

  void Remove(EvictionNode& chunk) override {
    SideOf(chunk).chunks.Remove(chunk);
    SideOf(chunk).size -= chunk.size;
  }

  void Evict(EvictionNode& chunk, uint64_t hash) override {
    Remove(chunk);
    SideOf(chunk).ghosts.Add(TagOf(hash), chunk.size);
  }

 private:
  struct Side {
    EvictionList chunks;
    uint64_t size = 0;
    Ghosts ghosts;
  };

  Side& SideOf(const EvictionNode& chunk) { return chunk.place == kFrequent ? frequent_ : recent_; }

  void Link(EvictionNode& chunk) {
    SideOf(chunk).chunks.MarkUsed(chunk);
    SideOf(chunk).size += chunk.size;
  }

  void TrimGhosts() {
    const auto rest = [](uint64_t whole, uint64_t part) { return whole - std::min(whole, part); };
    recent_.ghosts.TrimTo(rest(capacity_, recent_.size));
    frequent_.ghosts.TrimTo(
        rest(2 * capacity_, recent_.size + frequent_.size + recent_.ghosts.size()));
  }

  const uint64_t capacity_;
  Side recent_;
  Side frequent_;
  double recent_target_ = 0;
};

}  // namespace

std::unique_ptr<EvictionOrder> NewArcOrder(uint64_t capacity) {
  return std::make_unique<ArcOrder>(capacity);
}

}  // namespace kvloft
