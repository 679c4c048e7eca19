// Owns the entries of one arena, and finds the published ones by id. Entries lie in slabs and never
// move. The hash table is sharded, so a rehash stalls only for a small part of it. Not thread-safe.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/types/span.h"
#include "common/memory_budget.h"
#include "server/arena/entry.h"
#include "server/policy/shards.h"

namespace kvloft {

class EntryIndex {
 public:
  // The hash function's secret keys. Clients choose chunk keys, so without these they could flood
  // the table with collisions.
  using Secrets = std::array<uint64_t, 4>;

  EntryIndex();
  explicit EntryIndex(const Secrets& secrets) : secrets_(secrets) {}

  // Whether Create would take more memory than the process's MemoryBudget has for it.
  bool Full() const;
  // Returns a default entry with its `number` set. It is not in the table yet.
  ArenaEntry& Create();
  // The entry must not be in the table.
  void Destroy(ArenaEntry& entry);
  // At() accepts every number below this. A destroyed entry reads as not published.
  uint32_t end_number() const { return end_number_; }
  ArenaEntry& At(uint32_t number) const {
    return (*slabs_[number / kSlabEntries])[number % kSlabEntries];
  }

  // The number of entries in the table.
  uint64_t size() const { return size_; }
  // The table must not have the entry's id yet.
  void Insert(const ArenaEntry& entry);
  void Erase(const ArenaEntry& entry);
  // Returns null if the table lacks the id.
  ArenaEntry* Find(const ChunkId& id) const { return Find(id, HashOf(id)); }

  // These call `visit` with what Find would return for each id. They are several times faster,
  // because they prefetch for a batch of ids at once. `visit` may erase and destroy entries, but
  // must not add any.
  template <typename Visit>
  void FindEach(absl::Span<const ChunkId> ids, Visit visit) const {
    FindEach(ids.begin(), ids.size(), visit);
  }
  template <typename Visit>
  void FindEachBackwards(absl::Span<const ChunkId> ids, Visit visit) const {
    FindEach(ids.rbegin(), ids.size(), visit);
  }

 private:
  static constexpr size_t kSlabEntries = 512;
  // Each entry is charged for all the memory that its chunk needs. That includes its cells, its
  // place in the eviction order, and its record in the pool's
  // table.
  static constexpr uint64_t kChargedSlabBytes = kSlabEntries * 320;
  static constexpr size_t kFirstBatchIds = 4;
  static constexpr size_t kBatchIds = 64;
  static constexpr uint32_t kPrefetchDistance = 16;
  static constexpr size_t kMinCells = 8;
  static constexpr size_t kCacheLineBytes = 64;

  // The tag is a part of the hash and gives the cell's home, so a rehash reads no entry.
  struct Cell {
    uint32_t tag = 0;  // 0 if it is empty.
    uint32_t number = 0;
  };
  // Open addressing with linear probing. The number of cells is a power of two.
  struct Shard {
    size_t Home(uint32_t tag) const { return (tag >> 1) & (cells.size() - 1); }
    size_t After(size_t at) const { return (at + 1) & (cells.size() - 1); }
    // Returns the first cell from `at` on that has the tag or is empty.
    size_t Seek(uint32_t tag, size_t at) const {
      while (cells[at].tag != tag && cells[at].tag != 0) at = After(at);
      return at;
    }
    void Place(Cell cell) { cells[Seek(0, Home(cell.tag))] = cell; }

    std::vector<Cell> cells = std::vector<Cell>(kMinCells);
    size_t used = 0;
  };

  // The state of a stride predictor: the last entry found, and its distance from the one before,
  // modulo 2^32.
  struct Stride {
    uint32_t number = 0;
    uint32_t step = 0;
  };

  static uint32_t CellTagOf(uint64_t hash) { return hash >> 32 | 1; }
  uint64_t HashOf(const ChunkId& id) const;
  ArenaEntry* Find(const ChunkId& id, uint64_t hash) const;
  template <typename Ids, typename Visit>
  void FindEach(const Ids& ids, size_t count, Visit& visit) const;
  template <typename Ids, typename Visit>
  void FindInTable(const Ids& ids, size_t count, Visit& visit) const;
  // The two stages of group prefetching. The first prefetches the id's cell and returns its hash.
  // The second prefetches and returns the first entry with that tag, or null.
  uint64_t PrefetchCell(const ChunkId& id) const;
  ArenaEntry* PrefetchCandidate(uint64_t hash) const;
  // Returns the next entry if the stride is 1 or -1, and otherwise null.
  ArenaEntry* PredictNext(Stride stride) const;
  ArenaEntry* PrefetchEntry(uint32_t number) const;

  const Secrets secrets_;
  std::vector<std::unique_ptr<std::array<ArenaEntry, kSlabEntries>>> slabs_;
  std::vector<MemoryBudget::Claim> charges_;  // One for each slab.
  std::deque<uint32_t> free_numbers_;
  uint32_t end_number_ = 0;
  Shards<Shard> shards_;
  uint64_t size_ = 0;
};

// A chain's chunks are created one after another, so their numbers mostly rise by one, or fall by
// one where they replace an evicted chain. Predicting the next entry avoids the hash table's cache
// misses.
template <typename Ids, typename Visit>
void EntryIndex::FindEach(const Ids& ids, size_t count, Visit& visit) const {
  Stride stride;
  const auto track_and_visit = [&](ArenaEntry* entry) {
    stride = entry != nullptr ? Stride{entry->number, entry->number - stride.number} : Stride();
    visit(entry);
  };
  for (size_t next = 0; next < count;) {
    const size_t some = std::min(count - next, next == 0 ? kFirstBatchIds : kBatchIds);
    FindInTable(ids + next, some, track_and_visit);
    for (next += some; next < count; ++next) {
      ArenaEntry* const entry = PredictNext(stride);
      if (entry == nullptr || !entry->IsPublishedAs(ids[next])) break;
      track_and_visit(entry);
    }
  }
}

template <typename Ids, typename Visit>
void EntryIndex::FindInTable(const Ids& ids, size_t count, Visit& visit) const {
  std::array<uint64_t, kBatchIds> hashes;
  std::array<ArenaEntry*, kBatchIds> candidates;
  for (size_t i = 0; i < count; ++i) hashes[i] = PrefetchCell(ids[i]);
  for (size_t i = 0; i < count; ++i) candidates[i] = PrefetchCandidate(hashes[i]);
  for (size_t i = 0; i < count; ++i) {
    const bool right = candidates[i] == nullptr || candidates[i]->IsPublishedAs(ids[i]);
    visit(right ? candidates[i] : Find(ids[i], hashes[i]));
  }
}

inline uint64_t EntryIndex::HashOf(const ChunkId& id) const {
  const auto fold = [](uint64_t a, uint64_t b) {
    const absl::uint128 product = absl::uint128(a) * b;
    return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
  };
  std::array<uint64_t, 4> words;
  std::memcpy(words.data(), &id, sizeof words);
  const uint64_t key = fold(words[2] ^ secrets_[0], words[3] ^ secrets_[1]);
  return fold(key ^ words[0] ^ secrets_[2], words[1] ^ secrets_[3]);
}

inline uint64_t EntryIndex::PrefetchCell(const ChunkId& id) const {
  const uint64_t hash = HashOf(id);
  const Shard& shard = shards_.For(hash);
  __builtin_prefetch(&shard.cells[shard.Home(CellTagOf(hash))]);
  return hash;
}

inline ArenaEntry* EntryIndex::PrefetchCandidate(uint64_t hash) const {
  const uint32_t tag = CellTagOf(hash);
  const Shard& shard = shards_.For(hash);
  const Cell cell = shard.cells[shard.Seek(tag, shard.Home(tag))];
  return cell.tag != 0 ? PrefetchEntry(cell.number) : nullptr;
}

inline ArenaEntry* EntryIndex::PredictNext(Stride stride) const {
  if (stride.step != 1 && stride.step != UINT32_MAX) return nullptr;
  if (const uint32_t ahead = stride.number + kPrefetchDistance * stride.step; ahead < end_number_) {
    PrefetchEntry(ahead);
  }
  const uint32_t next = stride.number + stride.step;
  return next < end_number_ ? &At(next) : nullptr;
}

inline ArenaEntry* EntryIndex::PrefetchEntry(uint32_t number) const {
  ArenaEntry& entry = At(number);
  for (size_t at = 0; at < sizeof entry; at += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(&entry) + at);
  }
  return &entry;
}

}  // namespace kvloft
