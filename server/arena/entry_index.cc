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
  Part& part = parts_.For(hash);
  if (++part.used > part.cells.size() / 4 * 3) {
    for (const Cell cell : std::exchange(part.cells, std::vector<Cell>(2 * part.cells.size()))) {
      if (cell.tag != 0) part.Place(cell);
    }
  }
  part.Place({CellTagOf(hash), entry.number});
  ++size_;
}

void EntryIndex::Erase(const ArenaEntry& entry) {
  const uint64_t hash = HashOf(entry.id());
  const uint32_t tag = CellTagOf(hash);
  Part& part = parts_.For(hash);
  size_t gap = part.Seek(tag, part.Home(tag));
  while (part.cells[gap].number != entry.number) gap = part.Seek(tag, part.After(gap));
  // A later cell moves into the gap if a search for it would pass there.
  const size_t mask = part.cells.size() - 1;
  for (size_t at = part.After(gap); part.cells[at].tag != 0; at = part.After(at)) {
    if (((at - part.Home(part.cells[at].tag)) & mask) < ((at - gap) & mask)) continue;
    part.cells[gap] = part.cells[at];
    gap = at;
  }
  part.cells[gap] = {};
  --part.used;
  --size_;
}

ArenaEntry* EntryIndex::Find(const ChunkId& id, uint64_t hash) const {
  const uint32_t tag = CellTagOf(hash);
  const Part& part = parts_.For(hash);
  for (size_t at = part.Seek(tag, part.Home(tag)); part.cells[at].tag != 0;
       at = part.Seek(tag, part.After(at))) {
    if (ArenaEntry& entry = At(part.cells[at].number); entry.id() == id) return &entry;
  }
  return nullptr;
}

}  // namespace kvloft
