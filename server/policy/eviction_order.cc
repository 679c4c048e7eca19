#include "server/policy/eviction_order.h"

#include "server/policy/adaptive_order.h"
#include "server/policy/arc_order.h"

namespace kvloft {
namespace {

// A chunk's `place` is the number of the request that last used it, or 0.
class LruOrder final : public EvictionOrder {
 public:
  void Add(EvictionNode& chunk, uint64_t /*hash*/) override { chunks_.MarkUsed(chunk); }
  void Touch(EvictionNode& chunk, const Access& use, uint32_t /*position*/) override {
    chunk.place = use.request;
    chunks_.MarkUsed(chunk);
  }
  bool Outranks(const EvictionNode& victim, const LastUse& use) const override {
    return victim.place > use.request;
  }
  EvictionNode* Victim(InUse in_use) override { return chunks_.Victim(in_use); }
  void Remove(EvictionNode& chunk) override { chunks_.Remove(chunk); }

 private:
  EvictionList chunks_;
};

}  // namespace

std::unique_ptr<EvictionOrder> EvictionOrder::Create(Policy policy, uint64_t capacity) {
  if (policy == Policy::kLru) return std::make_unique<LruOrder>();
  return policy == Policy::kArc ? NewArcOrder(capacity) : NewAdaptiveOrder();
}

}  // namespace kvloft
