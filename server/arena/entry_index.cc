#include "server/arena/entry_index.h"

#include <utility>

#include "common/random_bits.h"

namespace kvloft {

EntryIndex::EntryIndex()
    : EntryIndex(Secrets{RandomBits(), RandomBits(), RandomBits(), RandomBits()}) {}

bool EntryIndex::Full() const {
  return free_numbers_.empty() && end_number_ % kSlabEntries == 0 &&
         !MemoryBudget::OfProcess().IndexMayGrow(slabs_.size() * kChargedSlabBytes,
                                                 kChargedSlabBytes);
}

ArenaEntry& EntryIndex::Create() {
  if (free_numbers_.empty()) {
    if (end_number_ % kSlabEntries == 0) {
      charges_.push_back(MemoryBudget::OfProcess().GrowIndex(slabs_.size() * kChargedSlabBytes,
                                                             kChargedSlabBytes));
      slabs_.push_back(std::make_unique<std::array<ArenaEntry, kSlabEntries>>());
    }
    free_numbers_.push_back(end_number_++);
  }
  ArenaEntry& entry = At(free_numbers_.back());
  entry.number = free_numbers_.back();
  free_numbers_.pop_back();
  return entry;
}

void EntryIndex::Destroy(ArenaEntry& entry) {
  free_numbers_.push_back(entry.number);
  std::destroy_at(&entry);
  std::construct_at(&entry);
}

void EntryIndex::Insert(const ArenaEntry& entry) {
  const uint64_t hash = HashOf(entry.id());
  Shard& shard = shards_.For(hash);
  if (++shard.used > shard.cells.size() / 4 * 3) {
    for (const Cell cell : std::exchange(shard.cells, std::vector<Cell>(2 * shard.cells.size()))) {
      if (cell.tag != 0) shard.Place(cell);
    }
  }
  shard.Place({CellTagOf(hash), entry.number});
  ++size_;
}

void EntryIndex::Erase(const ArenaEntry& entry) {
  const uint64_t hash = HashOf(entry.id());
  const uint32_t tag = CellTagOf(hash);
  Shard& shard = shards_.For(hash);
  size_t gap = shard.Seek(tag, shard.Home(tag));
  while (shard.cells[gap].number != entry.number) gap = shard.Seek(tag, shard.After(gap));
  // Backward-shift deletion: a later cell moves into the gap if its probe sequence passes there.
  const size_t mask = shard.cells.size() - 1;
  for (size_t at = shard.After(gap); shard.cells[at].tag != 0; at = shard.After(at)) {
    if (((at - shard.Home(shard.cells[at].tag)) & mask) < ((at - gap) & mask)) continue;
    shard.cells[gap] = shard.cells[at];
    gap = at;
  }
  shard.cells[gap] = {};
  --shard.used;
  --size_;
}

ArenaEntry* EntryIndex::Find(const ChunkId& id, uint64_t hash) const {
  const uint32_t tag = CellTagOf(hash);
  const Shard& shard = shards_.For(hash);
  for (size_t at = shard.Seek(tag, shard.Home(tag)); shard.cells[at].tag != 0;
       at = shard.Seek(tag, shard.After(at))) {
    if (ArenaEntry& entry = At(shard.cells[at].number); entry.id() == id) return &entry;
  }
  return nullptr;
}

}  // namespace kvloft
