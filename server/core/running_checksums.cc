#include "server/core/running_checksums.h"

#include "server/core/xxh3.h"

namespace kvloft {

struct RunningChecksums::State {
  XXH3_state_t hash{};
};

RunningChecksums::RunningChecksums() : state_(std::make_unique<State>()) {}
RunningChecksums::~RunningChecksums() = default;

void RunningChecksums::Expect(const ChunkInfo& chunk) {
  chunks_.push_back({StableHash(chunk.id), chunk.size_bytes});
}

void RunningChecksums::Add(ConstBytes bytes) {
  while (!bytes.empty() && next_ < chunks_.size()) {
    Chunk& chunk = chunks_[next_];
    if (added_bytes_ == 0) XXH3_64bits_reset_withSeed(&state_->hash, chunk.seed);
    const ConstBytes own = bytes.subspan(0, chunk.size_bytes - added_bytes_);
    XXH3_64bits_update(&state_->hash, own.data(), own.size());
    bytes.remove_prefix(own.size());
    added_bytes_ += own.size();
    if (added_bytes_ < chunk.size_bytes) return;
    chunk.checksum = XXH3_64bits_digest(&state_->hash);
    added_bytes_ = 0;
    ++next_;
  }
}

std::optional<uint64_t> RunningChecksums::Of(size_t index) const { return chunks_[index].checksum; }

}  // namespace kvloft
