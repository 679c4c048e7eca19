#include "bench/engine_cache.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace kvloft::bench {
namespace {

// The connector offers two steps' worth of blocks ahead. With steps of 8,192 tokens, that is this
// many chunks of a trace.
constexpr uint64_t kMarginChunks = 32;
constexpr uint64_t kCapacityPerMargin = 8;
constexpr size_t kLeavesRanked = 1024;

}  // namespace

uint32_t EngineCache::Begin(absl::Span<const Key> keys) {
  uint32_t used = 0;
  for (; used < keys.size(); ++used) {
    const auto found = chunks_.find(keys[used]);
    // A trace may give one id different prefixes, and a real engine would tell those apart.
    const Chunk* const parent = used > 0 ? &chunks_.at(keys[used - 1]) : nullptr;
    if (found == chunks_.end() || found->second.parent != parent) break;
    Use(found->second);
  }
  return used;
}

absl::Status EngineCache::Allocate(absl::Span<const Key> keys, uint32_t& used,
                                   const Backend& backend) {
  const uint64_t margin = std::min(kMarginChunks, capacity_ / kCapacityPerMargin);
  KVLOFT_RETURN_IF_ERROR(OfferAhead(keys.size() - used + margin, backend));
  for (; used < keys.size(); ++used) {
    Chunk* const parent = used > 0 ? &chunks_.at(keys[used - 1]) : nullptr;
    if (!chunks_.contains(keys[used])) {
      if (Available() == 0) break;
      if (chunks_.size() == capacity_) {
        const Key evicted = offered_.coldest()->key;
        offered_.Remove(*offered_.coldest());
        chunks_.erase(evicted);
      }
      chunks_[keys[used]] = {.key = keys[used], .parent = parent};
      if (parent != nullptr) ++parent->children;
    }
    Chunk& chunk = chunks_.at(keys[used]);
    if (chunk.parent != parent) break;
    Use(chunk);
  }
  return absl::OkStatus();
}

void EngineCache::End(absl::Span<const Key> keys, uint32_t used, std::vector<std::string> origins) {
  ++requests_;
  for (uint32_t position = 0; position < used; ++position) {
    Chunk& chunk = chunks_.at(keys[position]);
    if (position < origins.size()) chunk.origin = std::move(origins[position]);
    chunk.last_request = requests_;
    --chunk.users;
    ListIfLeaf(chunk);
  }
}

void EngineCache::Use(Chunk& chunk) {
  if (offered_.Contains(chunk) && chunk.parent != nullptr) ++chunk.parent->children;
  offered_.Remove(chunk);
  leaves_.Remove(chunk);
  ++chunk.users;
}

void EngineCache::ListIfLeaf(Chunk& chunk) {
  if (chunk.children == 0 && chunk.users == 0) leaves_.MarkUsed(chunk);
}

absl::Status EngineCache::OfferAhead(uint64_t chunks, const Backend& backend) {
  while (Available() < chunks && leaves_.size() > 0) {
    // A large cache ranks its leaves in turns.
    std::vector<Chunk*> leaves;
    std::vector<Key> keys;
    while (leaves.size() < std::min(leaves_.size(), kLeavesRanked)) {
      leaves.push_back(leaves_.coldest());
      keys.push_back(leaves.back()->key);
      leaves_.MarkUsed(*leaves.back());
    }
    KVLOFT_ASSIGN_OR_RETURN(const std::vector<float> worth, backend.rank(keys));
    if (worth.size() != keys.size()) return absl::UnknownError("the daemon ranked other keys");
    std::vector<std::pair<float, Chunk*>> ranked(leaves.size());
    for (size_t i = 0; i < leaves.size(); ++i) ranked[i] = {worth[i], leaves[i]};
    std::ranges::sort(ranked, {}, [](const auto& leaf) {
      return std::pair(leaf.first, leaf.second->last_request);
    });
    for (const auto& [unused, leaf] : ranked) {
      const size_t leaves_before = leaves_.size();
      KVLOFT_RETURN_IF_ERROR(OfferRun(*leaf, chunks - Available(), backend));
      // A run that is gone may have made its parent a leaf, which has no rank yet.
      if (Available() >= chunks || leaves_.size() == leaves_before) break;
    }
  }
  return absl::OkStatus();
}

// Offers up to `most` of the chunks that the tail's request was the last to use.
absl::Status EngineCache::OfferRun(Chunk& tail, uint64_t most, const Backend& backend) {
  std::vector<Key> chain;
  for (const Chunk* chunk = &tail; chunk != nullptr; chunk = chunk->parent) {
    chain.push_back(chunk->key);
  }
  std::ranges::reverse(chain);
  std::vector<std::string> origins;
  for (Chunk* chunk = &tail; chunk != nullptr && origins.size() < most; chunk = chunk->parent) {
    if (!leaves_.Contains(*chunk) || chunk->last_request != tail.last_request) break;
    origins.push_back(chunk->origin);
    leaves_.Remove(*chunk);
    offered_.MarkUsed(*chunk);
    if (chunk->parent == nullptr) continue;
    --chunk->parent->children;
    ListIfLeaf(*chunk->parent);
  }
  std::ranges::reverse(origins);
  if (std::ranges::any_of(origins, &std::string::empty)) return absl::OkStatus();
  return backend.offer(chain, std::move(origins));
}

}  // namespace kvloft::bench
