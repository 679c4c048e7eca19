// How a GPU's ways of copying are timed, checked and chosen, under the stand-in's model of costs.
#include <future>
#include <optional>

#include "server/transfer/cuda/hang_watch.h"
#include "server/transfer/layout.h"
#include "tests/cuda/support/copier.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

using stand_in::Call;

class GpuTrials : public StandInTest {
 protected:
  static constexpr uint64_t kEngineBytes = 16 * kMiB;
  static constexpr uint64_t kRowBytes = 1168;

  void TearDown() override {
    memory_.reset();
    copier_.reset();
    EXPECT_EQ(counts().late_copies, 0);
    EXPECT_EQ(counts().spins, 0);
  }

  // Registers 16 blocks, each of which is `rows` evenly spaced pieces.
  absl::Status Register(uint64_t row_bytes = kRowBytes, uint32_t rows = 16) {
    const PieceSpec piece{.block_stride_bytes = row_bytes,
                          .size_bytes = row_bytes,
                          .repeat = rows,
                          .repeat_stride_bytes = 16 * row_bytes,
                          .part_stride_bytes = row_bytes};
    memory_ = Must(copier_->Map({Copier::Region(engine_, cuda_.devices[0], 0, kEngineBytes)}));
    return memory_->Prepare(
        {Must(Layout::Create({1, 16, {piece}}, rows * row_bytes, {kEngineBytes}))});
  }

  // Stores 16 rows, checks them, and returns the way that they went.
  std::optional<CopyWay> WayOfAStore() {
    const ByWay<uint64_t> before = Stats().stores.copied_bytes;
    const CopyRange rows{0, 0, copier_->pool(), kRowBytes, 16, kRowBytes, kRowBytes};
    EXPECT_OK(Copier::Start(*memory_, Direction::kFromEngine, {rows}).get());
    EXPECT_TRUE(copier_->Read(0, 16 * kRowBytes) == Pattern(kEngineSeed, 16 * kRowBytes));
    for (const CopyWay way : kCopyWays) {
      if (Stats().stores.copied_bytes[way] == before[way] + 16 * kRowBytes) return way;
    }
    return std::nullopt;
  }

  GpuStats Stats() { return copier_->ipc().Stats().at(0); }
  static void Slow(Call call, int nanoseconds) {
    settings().QuirksOf(call).extra_row_nanoseconds = nanoseconds;
  }

  const EngineProcess engine_{kEngineBytes};
  std::optional<Copier> copier_{std::in_place};
  std::shared_ptr<EngineMemory> memory_;
};

TEST_F(GpuTrials, TheDefaultsWinUnderThePlainModel) {
  for (const uint64_t row_bytes : {kRowBytes, uint64_t{41984}, 64 * kKiB, 512 * kKiB}) {
    ASSERT_OK(Register(row_bytes, 2));
    for (const GpuCopyStats& stats : {Stats().loads, Stats().stores}) {
      EXPECT_NEAR(stats.contiguous_bytes_per_second, 45e9, 5e9);
      for (const uint64_t rows : CopySpeeds::kRowCounts) {
        const CopyWay usual = CopyChoices{.batches = true}.WayFor(row_bytes, rows);
        EXPECT_EQ(stats.choices.WayFor(row_bytes, rows), usual) << row_bytes << " x " << rows;
        EXPECT_GT(stats.choices.SpeedsFor(row_bytes, rows)[usual], 0);
      }
    }
  }
}

TEST_F(GpuTrials, TouchNeitherTheEngineNorThePoolAndLeaveNothingBehind) {
  const auto buffer = Allocate(1);
  size_t before_bytes = 0;
  size_t after_bytes = 0;
  size_t total_bytes = 0;
  ASSERT_EQ(cuda_.mem_get_info(&before_bytes, &total_bytes), CUDA_SUCCESS);
  ASSERT_OK(Register());
  ASSERT_EQ(cuda_.mem_get_info(&after_bytes, &total_bytes), CUDA_SUCCESS);
  EXPECT_EQ(after_bytes, before_bytes);
  EXPECT_GT(counts().trial_calls, 0);
  EXPECT_EQ(counts().descriptors(), 0);
  EXPECT_EQ(copier_->Read(0, kMiB), std::string(kMiB, '\0'));
  EXPECT_TRUE(Eventually([] { return counts().pinned_bytes == Copier::kPoolBytes; }));
}

TEST_F(GpuTrials, RunOnceForEachSizeOfPiece) {
  ASSERT_OK(Register());
  const int64_t calls = counts().trial_calls;
  ASSERT_OK(Register(kRowBytes + 100, 4));
  EXPECT_EQ(counts().trial_calls, calls);
  ASSERT_OK(Register(2 * kRowBytes));
  EXPECT_GT(counts().trial_calls, calls);
}

// In the model 16 rows take 674 ns in a strided batch, 2,674 ns by a 2D call, 5,174 ns in a plain
// batch and 37,174 ns by single calls.
struct Costs {
  int strided_batch_ns;
  int two_d_ns;
  int batch_ns;
  CopyWay expected;
};

class GpuCosts : public GpuTrials, public testing::WithParamInterface<Costs> {};

TEST_P(GpuCosts, AWayThatIsClearlyQuickerIsTaken) {
  Slow(Call::kStridedBatch, GetParam().strided_batch_ns);
  Slow(Call::kTwoD, GetParam().two_d_ns);
  Slow(Call::kBatch, GetParam().batch_ns);
  ASSERT_OK(Register());
  EXPECT_EQ(WayOfAStore(), GetParam().expected);
  EXPECT_EQ(Stats().loads.choices.WayFor(kRowBytes, 16), GetParam().expected);
}

INSTANTIATE_TEST_SUITE_P(Extra, GpuCosts,
                         testing::Values(Costs{140, 0, 0, CopyWay::kStridedBatch},
                                         Costs{200, 0, 0, CopyWay::kTwoD},
                                         Costs{1000, 1000, 0, CopyWay::kBatch},
                                         Costs{9000, 9000, 9000, CopyWay::kSingle}));

TEST_F(GpuTrials, OnlyPiecesThatStaySlowAreReportedToTheClient) {
  ASSERT_OK(Register(16 * kKiB));
  EXPECT_EQ(memory_->slow_copy_bytes_per_second(), 0);
  // Scattered blocks of one piece go in pairs, which take 347 ns each.
  ASSERT_OK(Register(kRowBytes, 1));
  EXPECT_NEAR(memory_->slow_copy_bytes_per_second(), 6.6e9, 0.1e9);
}

TEST_F(GpuTrials, AWayThatCopiesWronglyIsNeverTaken) {
  settings().QuirksOf(Call::kStridedBatch).miscopies = true;
  settings().QuirksOf(Call::kTwoD).miscopies = true;
  ASSERT_OK(Register());
  EXPECT_EQ(WayOfAStore(), CopyWay::kBatch);
  EXPECT_THAT(Stats().loads.disabled_because[CopyWay::kStridedBatch],
              testing::HasSubstr("came back wrong"));
}

TEST_F(GpuTrials, AGpuWhoseSingleCallsCopyWronglyIsRefused) {
  settings().QuirksOf(Call::kCopy).miscopies = true;
  EXPECT_TRUE(Fails(Register(), absl::StatusCode::kFailedPrecondition, "came back wrong"));
  EXPECT_FALSE(copier_->ipc().health().ok());
}

TEST_F(GpuTrials, AWayThatFailsItsTrialIsLeftOut) {
  settings().trials_too = true;
  Inject(Call::kStridedBatch, CUDA_ERROR_UNKNOWN);
  ASSERT_OK(Register());
  EXPECT_EQ(Stats().loads.choices.WayFor(kRowBytes, 16), CopyWay::kTwoD);
}

TEST_F(GpuTrials, WithoutFreeGpuMemoryTheDefaultsServeUntilTheNextRegistration) {
  Slow(Call::kStridedBatch, 200);
  Inject(Call::kAllocate, CUDA_ERROR_OUT_OF_MEMORY);
  ASSERT_OK(Register());
  EXPECT_THAT(Stats().unmeasured_because, testing::HasSubstr("CUDA_ERROR_OUT_OF_MEMORY"));
  EXPECT_EQ(WayOfAStore(), CopyWay::kStridedBatch);
  ASSERT_OK(Register());
  EXPECT_EQ(Stats().unmeasured_because, "");
  EXPECT_EQ(WayOfAStore(), CopyWay::kTwoD);
}

TEST_F(GpuTrials, ATrialThatHangsRefusesItsRegistration) {
  settings().trials_too = true;
  settings().QuirksOf(Call::kBatch).hangs = true;
  auto registered = std::async(std::launch::async, [this] { return Register(); });
  EXPECT_TRUE(Eventually([] { return counts().hung_calls == 1; }));
  copier_->ipc().Tick(HangWatch::kLimit);
  EXPECT_TRUE(Eventually(
      [&] { return registered.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }));
  settings().QuirksOf(Call::kBatch).hangs = false;
  EXPECT_TRUE(Fails(registered.get(), absl::StatusCode::kFailedPrecondition, "hangs"));
}

}  // namespace
}  // namespace kvloft
