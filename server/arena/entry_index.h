// The entries of one arena: it owns them, and finds the published ones by id. No call moves an
// entry or more than a small part of the table, whatever their number. Not thread-safe.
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
  // Of its hash. Clients choose keys, so they must not know which collide.
  using Secrets = std::array<uint64_t, 4>;

  EntryIndex();
  explicit EntryIndex(const Secrets& secrets) : secrets_(secrets) {}

  // Whether Create would take more memory than the process's MemoryBudget has for it.
  bool Full() const;
  // An entry as it is by default, apart from its number.
  ArenaEntry& Create();
  // It must not be in the table.
  void Destroy(ArenaEntry& entry);
  // Every number below this names an entry. That of a destroyed one is not published.
  uint32_t end_number() const { return end_number_; }
  ArenaEntry& At(uint32_t number) const {
    return (*slabs_[number / kSlabEntries])[number % kSlabEntries];
  }

  // How many entries the table has.
  uint64_t size() const { return size_; }
  // The table must lack the entry's id.
  void Insert(const ArenaEntry& entry);
  void Erase(const ArenaEntry& entry);
  // Null if the table lacks it.
  ArenaEntry* Find(const ChunkId& id) const { return Find(id, HashOf(id)); }

  // These call `visit` with what Find returns for each id. They are several times quicker, because
  // they wait for the memory of many at once. `visit` may erase and destroy entries, but add none.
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
  // An entry is charged all that its chunk takes: also its cells, its rank and its record
  // in the pool's table.
  static constexpr uint64_t kChargedSlabBytes = kSlabEntries * 320;
  static constexpr size_t kFoundAtFirst = 4;
  static constexpr size_t kFoundAtOnce = 64;
  static constexpr uint32_t kEntriesAhead = 16;
  static constexpr size_t kLeastCells = 8;
  static constexpr size_t kCacheLineBytes = 64;

  // Its tag also says where it belongs, so a part grows without reading an entry.
  struct Cell {
    uint32_t tag = 0;  // 0 if it is empty.
    uint32_t number = 0;
  };
  // Open addressing with linear probing. The number of cells is a power of two.
  struct Part {
    size_t Home(uint32_t tag) const { return (tag >> 1) & (cells.size() - 1); }
    size_t After(size_t at) const { return (at + 1) & (cells.size() - 1); }
    // The first cell from `at` on that has the tag or is empty.
    size_t Seek(uint32_t tag, size_t at) const {
      while (cells[at].tag != tag && cells[at].tag != 0) at = After(at);
      return at;
    }
    void Place(Cell cell) { cells[Seek(0, Home(cell.tag))] = cell; }

    std::vector<Cell> cells = std::vector<Cell>(kLeastCells);
    size_t used = 0;
  };

  // The latest entry that was found, and how far it is from the one before, modulo 2^32.
  struct Trail {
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
  // These two start to fetch the id's cell, and the first entry that has its tag.
  uint64_t Approach(const ChunkId& id) const;
  ArenaEntry* Guess(uint64_t hash) const;
  // The next entry in the direction of the trail, or null.
  ArenaEntry* Follow(Trail trail) const;
  ArenaEntry* Fetch(uint32_t number) const;

  const Secrets secrets_;
  std::vector<std::unique_ptr<std::array<ArenaEntry, kSlabEntries>>> slabs_;
  std::vector<MemoryBudget::Claim> charges_;  // One for each slab.
  std::deque<uint32_t> free_numbers_;
  uint32_t end_number_ = 0;
  Shards<Part> parts_;
  uint64_t size_ = 0;
};

// A chain's chunks are created one after another, so their numbers mostly rise, or fall where they
// replace a chain that was evicted. Following them saves the reads of the table, which are
// scattered.
template <typename Ids, typename Visit>
void EntryIndex::FindEach(const Ids& ids, size_t count, Visit& visit) const {
  Trail trail;
  const auto note_and_visit = [&](ArenaEntry* entry) {
    trail = entry != nullptr ? Trail{entry->number, entry->number - trail.number} : Trail();
    visit(entry);
  };
  for (size_t next = 0; next < count;) {
    const size_t some = std::min(count - next, next == 0 ? kFoundAtFirst : kFoundAtOnce);
    FindInTable(ids + next, some, note_and_visit);
    for (next += some; next < count; ++next) {
      ArenaEntry* const entry = Follow(trail);
      if (entry == nullptr || !entry->IsPublishedAs(ids[next])) break;
      note_and_visit(entry);
    }
  }
}

template <typename Ids, typename Visit>
void EntryIndex::FindInTable(const Ids& ids, size_t count, Visit& visit) const {
  std::array<uint64_t, kFoundAtOnce> hashes;
  std::array<ArenaEntry*, kFoundAtOnce> guesses;
  for (size_t i = 0; i < count; ++i) hashes[i] = Approach(ids[i]);
  for (size_t i = 0; i < count; ++i) guesses[i] = Guess(hashes[i]);
  for (size_t i = 0; i < count; ++i) {
    const bool right = guesses[i] == nullptr || guesses[i]->IsPublishedAs(ids[i]);
    visit(right ? guesses[i] : Find(ids[i], hashes[i]));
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

inline uint64_t EntryIndex::Approach(const ChunkId& id) const {
  const uint64_t hash = HashOf(id);
  const Part& part = parts_.For(hash);
  __builtin_prefetch(&part.cells[part.Home(CellTagOf(hash))]);
  return hash;
}

inline ArenaEntry* EntryIndex::Guess(uint64_t hash) const {
  const uint32_t tag = CellTagOf(hash);
  const Part& part = parts_.For(hash);
  const Cell cell = part.cells[part.Seek(tag, part.Home(tag))];
  return cell.tag != 0 ? Fetch(cell.number) : nullptr;
}

inline ArenaEntry* EntryIndex::Follow(Trail trail) const {
  if (trail.step != 1 && trail.step != UINT32_MAX) return nullptr;
  if (const uint32_t ahead = trail.number + kEntriesAhead * trail.step; ahead < end_number_) {
    Fetch(ahead);
  }
  const uint32_t next = trail.number + trail.step;
  return next < end_number_ ? &At(next) : nullptr;
}

inline ArenaEntry* EntryIndex::Fetch(uint32_t number) const {
  ArenaEntry& entry = At(number);
  for (size_t at = 0; at < sizeof entry; at += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(&entry) + at);
  }
  return &entry;
}

}  // namespace kvloft
