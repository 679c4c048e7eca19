#include "bench/index_growth.h"

#include "bench/prompt_rig.h"
#include "server/arena/arena.h"
#include "server/policy/admission.h"
#include "server/policy/reuse_predictor.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

class GrowingIndex {
 public:
  explicit GrowingIndex(uint64_t chunks)
      : arena_(chunks, {}, [](uint32_t /*slot*/) {}),
        admission_({.capacity_bytes = chunks * kPageBytes}, absl::UnixEpoch()) {
    predictor_.Cover(chunks);
  }

  void Store(absl::Span<const Key> keys) {
    std::vector<ChunkId> ids;
    std::vector<uint64_t> hashes;
    std::vector<Admission::Chunk> offered;
    for (uint32_t position = 0; position < keys.size(); ++position) {
      hashes.push_back(StableHash(ids.emplace_back(ChunkId{.key = keys[position]})));
      offered.push_back({hashes.back(), kPageBytes, position});
    }
    const Access use = predictor_.Continue(hashes);
    admission_.Judge({.request = use.request, .chunks = offered}, absl::UnixEpoch());
    for (uint32_t position = 0; position < keys.size(); ++position) {
      const Pin pin = arena_.Allocate({ids[position], kPageBytes, position});
      if (pin) arena_.Publish(pin);
    }
    arena_.Touch(ids, use);
  }

 private:
  Arena arena_;
  ReusePredictor predictor_;
  Admission admission_;
};

}  // namespace

std::vector<double> TimeIndexGrowth(uint32_t prompts, uint32_t keys) {
  GrowingIndex index(uint64_t{prompts} * keys);
  std::vector<double> seconds(prompts + prompts / 10);
  for (size_t prompt = 0; prompt < seconds.size(); ++prompt) {
    const std::vector<Key> chain = PromptRig::Keys(prompt, keys);
    const absl::Duration before = CpuTime();
    index.Store(chain);
    seconds[prompt] = absl::ToDoubleSeconds(CpuTime() - before);
  }
  return seconds;
}

}  // namespace kvloft::bench
