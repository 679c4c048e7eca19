#include "server/policy/eviction_order.h"

#include "server/policy/adaptive_order.h"
#include "server/policy/arc_order.h"

namespace kvloft {
namespace {

class LruOrder final : public EvictionOrder {
 public:
  void Add(EvictionNode& chunk, uint64_t /*hash*/) override { chunks_.MarkUsed(chunk); }
  void Touch(EvictionNode& chunk, const Access& /*use*/, uint32_t /*position*/) override {
    chunks_.MarkUsed(chunk);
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
