// A hash table in many shards, each of which rehashes on its own. One table of millions of entries
// would stall its callers for most of a second whenever it grew. Not thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvloft {

template <typename Table>
class Shards {
 public:
  static constexpr size_t kCount = 256;

  Table& For(uint64_t hash) { return tables_[hash % kCount]; }
  const Table& For(uint64_t hash) const { return tables_[hash % kCount]; }

  auto begin() { return tables_.begin(); }
  auto end() { return tables_.end(); }

 private:
  std::array<Table, kCount> tables_;
};

}  // namespace kvloft
