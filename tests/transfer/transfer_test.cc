#include <sys/mman.h>

#include <algorithm>
#include <future>

#include "common/file_io.h"
#include "common/streaming_copy.h"
#include "server/transfer/host_copy.h"
#include "server/transfer/host_memory.h"
#include "server/transfer/layout.h"
#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

absl::StatusOr<Layout> OfPieces(std::vector<PieceSpec> pieces) {
  return Layout::Create({.blocks_per_chunk = 2, .block_count = 10, .pieces = std::move(pieces)},
                        200, {1000});
}

TEST(Layout, PlansEachByteAsTheFormulaSays) {
  std::mt19937 random(3);
  for (int round = 0; round < 100; ++round) {
    const uint64_t size = 1 + random() % 9;
    const uint32_t layers = 1 + random() % 4;
    const PieceSpec piece{.offset_bytes = random() % 5,
                          .block_stride_bytes = size + random() % 2,
                          .size_bytes = size,
                          .repeat = layers,
                          .repeat_stride_bytes = 200,
                          .part_stride_bytes = size};
    const uint64_t part = size * layers;
    const Layout layout = Must(Layout::Create({2, 10, {piece}}, 2 * part, {1000}));
    const std::vector<int32_t> blocks = {static_cast<int32_t>(random() % 10), 4};
    const std::vector<std::byte> region = Noise(round, 1000);
    std::vector<std::byte> pool(2 * part + 1);
    const size_t cut = 1 + random() % (2 * part - 1);
    const std::vector<Bytes> spans = {absl::MakeSpan(pool).last(cut),
                                      absl::MakeSpan(pool).first(2 * part - cut)};
    std::vector<CopyRange> ranges;
    layout.Plan(Direction::kFromEngine, blocks, spans, ranges);
    for (const CopyRange& range : ranges) {
      std::memcpy(range.host, &region[range.region_offset_bytes], range.size_bytes);
    }
    const std::vector<std::byte> chunk = Gather(spans, 2 * part);
    for (size_t at = 0; at < chunk.size(); ++at) {
      ASSERT_EQ(chunk[at],
                region[piece.offset_bytes + blocks[at / part] * piece.block_stride_bytes +
                       at % part / size * 200 + at % size]);
    }
  }
}

TEST(Layout, MergesWhatIsAdjacentOnBothSides) {
  const Layout layout = Must(OfPieces({{0, 50, 100, 50, 50}, {0, 0, 100, 50, 0}}));
  std::vector<std::byte> chunk(200);
  std::vector<CopyRange> ranges;
  layout.Plan(Direction::kToEngine, {3, 4}, {absl::MakeSpan(chunk)}, ranges);
  ASSERT_EQ(ranges.size(), 1U);
  EXPECT_EQ(ranges[0].region_offset_bytes, 300U);
  EXPECT_EQ(ranges[0].size_bytes, 200U);
}

TEST(Layout, RefusesPiecesThatLeaveTheirBounds) {
  EXPECT_TRUE(Fails(OfPieces({{0, 1, 100, 100, 0}}), kInvalid, "past the end of region 0"));
  EXPECT_TRUE(Fails(OfPieces({{0, UINT64_MAX - 9, 10, 10, 0}}), kInvalid, "past the end"));
  EXPECT_TRUE(Fails(OfPieces({{0, 0, UINT64_MAX / 9 + 1, 1, 0}}), kInvalid, "past the end"));
  EXPECT_TRUE(Fails(OfPieces({{1, 0, 100, 100, 0}}), kInvalid, "region 1 of 1"));
  EXPECT_TRUE(Fails(OfPieces({{0, 0, 100, 100, 1}}), kInvalid, "past a block's 100 bytes"));
  EXPECT_TRUE(Fails(OfPieces({{0, 0, 100, 9, 0}, {0, 9, 100, 9, 8}}), kInvalid, "overlap"));
  EXPECT_TRUE(Fails(OfPieces({{0, 0, 8, 9, 0}}), kInvalid, "blocks would overlap"));
  EXPECT_TRUE(Fails(OfPieces({{.size_bytes = 1, .repeat = UINT32_MAX}}),
                    absl::StatusCode::kResourceExhausted, "65536"));
}

TEST(Layout, SlicesMustWriteEachByteOnce) {
  const Layout low = Must(OfPieces({{0, 0, 100, 60, 0}}));
  const Layout high = Must(OfPieces({{0, 0, 100, 40, 60}}));
  const Layout replica =
      Must(OfPieces({{.block_stride_bytes = 100, .size_bytes = 60, .load_only = true}}));
  EXPECT_OK(Layout::CheckTiling({&high, &replica, &low}));
  EXPECT_TRUE(Fails(Layout::CheckTiling({&low}), kInvalid, "no slice writes byte 60"));
  EXPECT_TRUE(Fails(Layout::CheckTiling({&high, &replica}), kInvalid, "no slice writes byte 0"));
  EXPECT_TRUE(Fails(Layout::CheckTiling({&low, &low, &high}), kInvalid, "two slices write"));
}

TEST(StreamingCopy, CopiesExactlyItsBytesAtAnyAlignment) {
  const std::vector<std::byte> source = Noise(1, 6000);
  for (size_t offset = 0; offset < 70; offset += 3) {
    for (const size_t size : {0, 1, 1023, 1024, 1087, 4096, 5001}) {
      std::vector<std::byte> target(6000);
      std::vector<std::byte> expected(6000);
      StreamingCopy(&target[offset], &source[5], size);
      FinishStreamingCopies();
      std::copy_n(&source[5], size, &expected[offset]);
      ASSERT_TRUE(target == expected) << offset << " " << size;
    }
  }
}

TEST(StreamingCopy, ShowsWhatItCopiedEvenIfTheSourceChanges) {
  for (size_t offset = 0; offset < 70; offset += 23) {
    for (const size_t size : {0, 1, 1023, 1087, 4096, 70001}) {
      std::vector<std::byte> source = Noise(1, size + 1);
      std::vector<std::byte> target(offset + size + 1);
      std::vector<std::byte> expected(offset);
      StreamingCopy(&target[offset], source.data(), size, [&](ConstBytes bytes) {
        std::ranges::fill(source, static_cast<std::byte>(expected.size() / 64 + 1));
        expected.insert(expected.end(), bytes.begin(), bytes.end());
      });
      FinishStreamingCopies();
      expected.emplace_back();
      ASSERT_TRUE(target == expected) << offset << " " << size;
    }
  }
}

TEST(HostCopy, MovesEveryByteAcrossItsStepsAndShowsThemInOrder) {
  const std::vector<std::byte> source = Noise(1, 3 * kHostStepBytes + 12345);
  ThreadPool workers("test", 3);
  for (const bool shows : {false, true}) {
    std::vector<std::byte> target(source.size());
    std::vector<std::byte> shown;
    std::vector<HostMove> moves;
    for (size_t at = 0, size = 7; at < source.size(); at += size, size = size * 9 + 1) {
      moves.push_back({&target[at], &source[at], std::min(size, source.size() - at)});
    }
    EngineMemory::Show show = [&](ConstBytes bytes) {
      shown.insert(shown.end(), bytes.begin(), bytes.end());
    };
    std::atomic<int> whole_when_done = 0;
    workers.Post(StartHostCopy(workers, moves, shows ? CopyThreads::kOne : CopyThreads::kAll,
                               shows ? std::move(show) : nullptr, [&](const absl::Status& /*ok*/) {
                                 whole_when_done += target == source ? 1 : 9;
                               }));
    workers.WaitUntilIdle();
    EXPECT_EQ(whole_when_done, 1);
    EXPECT_TRUE(!shows || shown == source);
  }
}

TEST(HostCopy, ASmallOnePassesALargeOne) {
  const std::vector<std::byte> source(4 * kHostStepBytes);
  std::vector<std::byte> target(source.size());
  ThreadPool workers("test", 1);
  std::promise<void> both_started;
  workers.Post([started = both_started.get_future()] { started.wait(); });
  std::vector<size_t> ended;
  for (const size_t size : {source.size(), size_t{1}}) {
    workers.Post(StartHostCopy(workers, {{target.data(), source.data(), size}}, CopyThreads::kAll,
                               nullptr,
                               [&, size](const absl::Status& /*ok*/) { ended.push_back(size); }));
  }
  both_started.set_value();
  workers.WaitUntilIdle();
  EXPECT_THAT(ended, testing::ElementsAre(1, source.size()));
}

TEST(HostMemory, RefusesMemoryThatCouldShrinkOrIsSmallerThanClaimed) {
  ThreadPool workers("test", 1);
  const UniqueFd unsealed(memfd_create("test", MFD_CLOEXEC));
  ASSERT_OK(Resize(unsealed.get(), 4096));
  EXPECT_TRUE(Fails(MapHostMemory({&unsealed, 1}, {{0, 0, 4096}}, workers), kInvalid, "SHRINK"));
  const UniqueFd sealed = Must(CreateSealedMemory("test", 4096));
  EXPECT_OK(MapHostMemory({&sealed, 1}, {{0, 96, 4000}}, workers));
  EXPECT_TRUE(Fails(MapHostMemory({&sealed, 1}, {{0, 97, 4000}}, workers), kInvalid, "past"));
  EXPECT_TRUE(Fails(MapHostMemory({&sealed, 1}, {{0, 2, UINT64_MAX}}, workers), kInvalid, "past"));
  EXPECT_TRUE(Fails(MapHostMemory({&sealed, 1}, {{1, 0, 1}}, workers), kInvalid, "descriptor 1"));
}

}  // namespace
}  // namespace kvloft
