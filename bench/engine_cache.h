// A model of an engine's own prefix cache, which treats kvloft as the vLLM connector does. It
// evicts the prompts that kvloft ranks lowest, tail first, and offers each chunk shortly before. It
// holds only keys, and knows nothing of later requests. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/id.h"
#include "server/policy/lru.h"

namespace kvloft::bench {

class EngineCache {
 public:
  // The calls on kvloft, or on a simulation of it.
  struct Backend {
    std::function<absl::StatusOr<std::vector<float>>(absl::Span<const Key> keys)> rank;
    // Offers the chain's last chunks, one for each origin.
    std::function<absl::Status(absl::Span<const Key> chain, std::vector<std::string> origins)>
        offer;
  };

  explicit EngineCache(uint64_t capacity_chunks) : capacity_(capacity_chunks) {}

  // A request calls these three in order. `used` counts the leading chunks of its prompt that the
  // cache keeps for it. Begin returns the engine's own hit, which is the first value of that count.
  uint32_t Begin(absl::Span<const Key> keys);
  // Makes room for the rest of the prompt, or for as much of it as fits.
  absl::Status Allocate(absl::Span<const Key> keys, uint32_t& used, const Backend& backend);
  // `origins` are those that the request's store has returned, if any.
  void End(absl::Span<const Key> keys, uint32_t used, std::vector<std::string> origins);

  // Offers every chunk that no request uses, as an engine does before it stops.
  absl::Status OfferAll(const Backend& backend) { return OfferAhead(capacity_, backend); }

 private:
  // The chunks form a prefix tree. One that has been offered waits for its eviction, and no longer
  // counts as its parent's child.
  struct Chunk {
    Key key;
    Chunk* parent = nullptr;
    uint32_t children = 0;
    uint32_t users = 0;
    uint64_t last_request = 0;
    // It is empty if the chunk is not to be offered.
    std::string origin;
    LruLink<Chunk> leaf_link;
    LruLink<Chunk> offered_link;
  };

  void Use(Chunk& chunk);
  void ListIfLeaf(Chunk& chunk);
  // Offers chunks until this many are free or ready to be evicted, or none is left.
  absl::Status OfferAhead(uint64_t chunks, const Backend& backend);
  absl::Status OfferRun(Chunk& tail, uint64_t most, const Backend& backend);
  uint64_t Available() const { return capacity_ - chunks_.size() + offered_.size(); }

  const uint64_t capacity_;
  absl::node_hash_map<Key, Chunk> chunks_;
  Lru<Chunk, &Chunk::leaf_link> leaves_;  // The chunks with neither children nor users.
  Lru<Chunk, &Chunk::offered_link> offered_;
  uint64_t requests_ = 0;
};

}  // namespace kvloft::bench
