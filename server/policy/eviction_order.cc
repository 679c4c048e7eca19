#include "server/policy/eviction_order.h"

#include "server/policy/adaptive_order.h"
#include "server/policy/arc_order.h"

namespace kvloft {
namespace {

class LruRanking final : public Ranking {
 public:
  void Add(Ranked& chunk, uint64_t /*hash*/) override { chunks_.MarkUsed(chunk); }
  void Touch(Ranked& chunk, const Use& /*use*/, uint32_t /*position*/) override {
    chunks_.MarkUsed(chunk);
  }
  Ranked* Victim(InUse in_use) override { return chunks_.Victim(in_use); }
  void Remove(Ranked& chunk) override { chunks_.Remove(chunk); }

 private:
  RankedList chunks_;
};

}  // namespace

std::unique_ptr<Ranking> Ranking::Create(Policy policy, uint64_t capacity) {
  if (policy == Policy::kLru) return std::make_unique<LruRanking>();
  return policy == Policy::kArc ? NewArcRanking(capacity) : NewAdaptiveRanking();
}

}  // namespace kvloft
