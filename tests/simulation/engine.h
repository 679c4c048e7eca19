// A simulated engine: it makes random requests, one at a time, and checks each answer against the
// model.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/cache/cache.h"
#include "tests/simulation/rank.h"
#include "tests/simulation/world.h"

namespace kvloft::simulation {

// The chunks of the space that the cache says it holds, on the tiers whose names begin so.
std::set<ChunkName> Locate(Cache& cache, const World& world, const Space& space,
                           absl::string_view tiers = "");

class Engine {
 public:
  Engine(World& world, Cache& cache, const Space& space, const Copier& copier);
  ~Engine() { Detach(); }

  void Act();

 private:
  struct Prompt {
    uint32_t conversation = 0;
    uint32_t start = 0;
    uint32_t end = 0;
  };

  struct Hit {
    Prompt prompt;  // It ends where the hit does.
    LeaseId lease;
    Moment moment;
  };

  // The prompt of the latest store that the engine's own cache holds.
  struct Held {
    Prompt prompt;
    Version version = 0;
    std::vector<std::string> origins;
  };

  void Attach();
  void Detach();
  ChunkName NameAt(const Prompt& prompt, uint32_t group, uint32_t position) const;
  absl::Span<uint64_t> Chunk(uint32_t group);
  bool plain() const { return spec_.groups.size() == 1; }

  // Each returns where the chunks that are now held end.
  uint32_t Store(const Prompt& prompt);
  uint32_t Put(const Prompt& prompt);
  void Hold(const Prompt& prompt);
  void Offer(const Held& held);
  // Sends every rank's slice, and returns the first rank's answer.
  TransferResult SendSlices(const Prompt& prompt, Version version, StoreParams params);
  void Compute(const Prompt& prompt, Version version);
  void StoreAndDrain(const Prompt& prompt);
  void CheckDrained(const Prompt& stored, const std::set<ChunkName>& on_disk) const;

  std::optional<Hit> Lookup(const Prompt& prompt, uint32_t readers);
  uint32_t PromisedEnd(const Prompt& prompt) const;
  void Load(const Hit& hit);
  void CancelLoad(const Hit& hit);
  void Get(const Hit& hit);
  void CheckLoaded(const Hit& hit, uint32_t count, const Moment& load);
  void CheckComplete(const Hit& hit, const TransferResult& result) const;
  void Trespass();

  World& world_;
  Model& model_;
  Cache& cache_;
  const Space space_;
  const NamespaceSpec spec_;
  const NamespaceId namespace_id_;
  const Copier copier_;
  const uint32_t rank_count_;
  std::deque<Rank> ranks_;
  std::vector<Answer> answers_;  // By rank.
  std::optional<Held> held_;
  std::vector<uint64_t> words_;  // Room for an inline transfer.
};

}  // namespace kvloft::simulation
