// Reads chunks out of packs, straight into the caller's pages. Chunks that lie next to each other
// and are asked for together take one call to the store. Any thread may call it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "server/tiers/shared/context.h"

namespace kvloft {

class PackReader {
 public:
  explicit PackReader(SharedTierContext& context) : context_(context) {}

  // As Tier::Read.
  void Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone done);

 private:
  struct Run;
  // A pack, and the page in it at which a run ends.
  using End = std::pair<FileId, uint32_t>;

  void WaitUntilComplete(const std::shared_ptr<Run>& run);
  void Fetch(Run& run);

  SharedTierContext& context_;
  Mutex mutex_;
  // The runs that can still grow.
  absl::flat_hash_map<End, std::shared_ptr<Run>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
