// The checksums of chunks whose bytes come by one after another, in pieces of any size. One thread
// at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/mapping.h"
#include "server/core/chunk.h"

namespace kvloft {

class RunningChecksums {
 public:
  RunningChecksums();
  ~RunningChecksums();

  // For each chunk in order, before any bytes.
  void Expect(const ChunkInfo& chunk);
  // Bytes beyond the last chunk are ignored.
  void Add(ConstBytes bytes);
  // What Checksum gives for it. Nothing until all of its bytes have come.
  std::optional<uint64_t> Of(size_t index) const;

 private:
  struct State;
  struct Chunk {
    uint64_t seed = 0;
    uint64_t size_bytes = 0;
    std::optional<uint64_t> checksum;
  };

  std::vector<Chunk> chunks_;
  size_t next_ = 0;
  uint64_t added_bytes_ = 0;  // Of that chunk.
  const std::unique_ptr<State> state_;
};

}  // namespace kvloft
