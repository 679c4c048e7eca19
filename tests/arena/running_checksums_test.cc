#include "server/core/running_checksums.h"

#include <random>

#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

TEST(RunningChecksums, AgreeWithWholeOnesHoweverTheBytesAreCut) {
  const std::vector chunks = {TestChunk(1), TestChunk(2, 4097), TestChunk(3, 70000)};
  std::vector<std::byte> all;
  std::vector<uint64_t> whole;
  for (const ChunkInfo& chunk : chunks) {
    std::vector<std::byte> bytes = BytesFor(chunk);
    whole.push_back(Checksum(chunk, {absl::MakeSpan(bytes)}));
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
  std::mt19937 random(1);
  for (const size_t longest : {3, 300, 5000, 200000}) {
    RunningChecksums running;
    for (const ChunkInfo& chunk : chunks) running.Expect(chunk);
    for (ConstBytes left = all; !left.empty();) {
      ASSERT_EQ(running.Of(2), std::nullopt);
      const ConstBytes piece = left.subspan(0, random() % longest);
      running.Add(piece);
      left.remove_prefix(piece.size());
    }
    for (size_t i = 0; i < chunks.size(); ++i) EXPECT_EQ(running.Of(i), whole[i]) << longest;
  }
}

}  // namespace
}  // namespace kvloft
