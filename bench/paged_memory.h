// KV memory laid out as in an engine, large enough for one set: a tensor for each layer, whose
// blocks are allocated in shuffled order. Its calls use every core, so only one thread at a time
// may make them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "bench/chunk_sets.h"
#include "client/cpp/client.h"
#include "common/thread_pool.h"
#include "common/unique_fd.h"

namespace kvloft::bench {

class PagedMemory {
 public:
  static absl::StatusOr<std::shared_ptr<PagedMemory>> Create(const ChunkSets& sets, int threads);

  const ChunkSets& sets() const { return sets_; }
  Bytes bytes() const { return mapping_.bytes(); }
  absl::StatusOr<client::Memory> RegisterWith(const client::Cache& cache) const;
  client::Blocks BlocksOf(const Prefix& prefix) const;

  void Fill(const Prefix& prefix);
  // Call it before a load, so that the old contents cannot pass the check.
  void Erase(const Prefix& prefix);
  // Returns DataLoss unless every byte matches the prefix.
  absl::Status Check(const Prefix& prefix);

  // These time one memcpy for each piece, from or to `chunks`, which lie end to end.
  absl::Duration TimeScatter(ConstBytes chunks);
  absl::Duration TimeGather(Bytes chunks);

 private:
  // `offset_bytes` is the piece's offset within the visited chunks, as if they lay end to end.
  using Visit = absl::FunctionRef<void(uint64_t offset_bytes, Bytes piece)>;

  PagedMemory(const ChunkSets& sets, UniqueFd file, Mapping mapping, int threads);
  absl::Duration VisitPieces(uint32_t slot, size_t chunks, Visit visit);

  const ChunkSets sets_;
  const UniqueFd file_;
  const Mapping mapping_;
  std::vector<int32_t> block_ids_;
  ThreadPool workers_;
};

}  // namespace kvloft::bench
