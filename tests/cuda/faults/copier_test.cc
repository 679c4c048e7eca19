// The daemon's side of the GPU path, watched and made to fail through the stand-in.
#include "tests/cuda/support/copier.h"

#include <atomic>
#include <optional>

#include "absl/time/clock.h"
#include "server/transfer/cuda/hang_watch.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

using stand_in::Call;

constexpr uint64_t kSizeBytes = 4 * kMiB;
constexpr auto kFailed = absl::StatusCode::kFailedPrecondition;

class GpuCopier : public StandInTest {
 protected:
  void TearDown() override {
    copier_.reset();
    EXPECT_EQ(counts().late_copies, 0);
    EXPECT_EQ(counts().spins, 0);
    EXPECT_EQ(counts().open_handles, 0);
    EXPECT_EQ(counts().pinned_bytes, 0);
    EXPECT_EQ(counts().contexts[0], 1);  // The engine's.
  }

  CudaIpcRegion Whole() const { return Copier::Region(engine_, cuda_.devices[0], 0, kSizeBytes); }
  absl::Status Health() { return copier_->ipc().Stats().at(0).health; }
  std::shared_ptr<EngineMemory> Map() { return Must(copier_->Map({Whole()})); }

  // Reads the engine's first `count` KiB into the pool, in reverse order so that they form no rows.
  std::future<absl::Status> StartRead(EngineMemory& memory, uint64_t count, int64_t at = 0) {
    std::vector<CopyRange> ranges;
    ranges.reserve(count);
    for (uint64_t i = 0; i < count; ++i) {
      ranges.push_back({0, (count - 1 - i) * kKiB, copier_->pool(at + i * kKiB), kKiB});
    }
    return Copier::Start(memory, Direction::kFromEngine, ranges);
  }
  bool Arrived(uint64_t count, int64_t at = 0) const {
    static const std::string engine = Pattern(kEngineSeed, kSizeBytes);
    std::string expected;
    for (uint64_t i = 0; i < count; ++i) expected.append(engine, (count - 1 - i) * kKiB, kKiB);
    return copier_->Read(at, count * kKiB) == expected;
  }
  // Reads the engine's first 32 KiB into the pool, as rows.
  absl::Status ReadRows(EngineMemory& memory) {
    const CopyRange rows{0, 0, copier_->pool(), kKiB, 32, kKiB, kKiB};
    return Copier::Start(memory, Direction::kFromEngine, {rows}).get();
  }
  bool RowsArrived() const {
    return copier_->Read(0, 32 * kKiB) == Pattern(kEngineSeed, 32 * kKiB);
  }
  // Gives an answer that comes too early the time to come.
  static bool StaysPending(const std::future<absl::Status>& result) {
    return result.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
  }

  const EngineProcess engine_{kSizeBytes};
  std::optional<Copier> copier_{std::in_place};
};

TEST_F(GpuCopier, AHandleIsOpenedOnceAndClosedWithItsLastUser) {
  const EngineProcess other(kMiB, 0);
  --counts().contexts[0];  // That engine's.
  auto first = Must(copier_->Map({Whole(), Whole()}));
  auto second = Map();
  EXPECT_EQ(counts().handle_opens, 1);
  first.reset();
  // Mapping waits for the closing that came before it.
  const auto later = Must(copier_->Map({Copier::Region(other, cuda_.devices[0], 0, 1)}));
  EXPECT_EQ(counts().open_handles, 2);
  EXPECT_OK(StartRead(*second, 1).get());
  second.reset();
  EXPECT_TRUE(Eventually([] { return counts().open_handles == 1; }));
  EXPECT_NE(counts().last_closing_thread, gettid());
  EXPECT_OK(StartRead(*Map(), 1).get());
}

TEST_F(GpuCopier, ARefusedRegistrationLeavesNoMappingContextOrPin) {
  EXPECT_FALSE(
      copier_->Map({Whole(), Copier::Region(engine_, cuda_.devices[0], 1, kSizeBytes)}).ok());
  EXPECT_EQ(counts().handle_opens, 1);
  EXPECT_EQ(counts().open_handles, 0);
  EXPECT_EQ(counts().contexts[0], 1);
  EXPECT_EQ(counts().pinned_bytes, 0);
}

TEST_F(GpuCopier, AContextThatCannotBeCreatedIsExplainedAndTriedAgain) {
  Inject(Call::kRetain, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_TRUE(Fails(copier_->Map({Whole()}), absl::StatusCode::kResourceExhausted,
                    "CUDA_ERROR_OUT_OF_MEMORY (from the stand-in); leave more memory free"));
  Inject(Call::kRetain, CUDA_ERROR_DEVICE_UNAVAILABLE);
  EXPECT_TRUE(Fails(copier_->Map({Whole()}), kFailed, "nvidia-smi -c DEFAULT"));
  EXPECT_OK(StartRead(*Map(), 1).get());
}

TEST_F(GpuCopier, ThePoolIsPinnedUnaskedAndForEveryGpu) {
  const auto first = Map();
  EXPECT_TRUE(Eventually([] { return counts().pinned_bytes == Copier::kPoolBytes; }));
  const EngineProcess other(kMiB, 2);
  EXPECT_OK(
      StartRead(*Must(copier_->Map({Copier::Region(other, cuda_.devices[2], 0, kMiB)})), 4).get());
  EXPECT_TRUE(Arrived(4));
  EXPECT_EQ(counts().pageable_copies, 0);
  EXPECT_EQ(counts().contexts[1], 0);
}

TEST_F(GpuCopier, ACopyPinsASlabThatTheBackgroundHasNotReached) {
  constexpr int64_t kLastSlab = 2 * PinnedPool::kSlabBytes;
  EXPECT_OK(StartRead(*Map(), 4, kLastSlab).get());
  EXPECT_TRUE(Arrived(4, kLastSlab));
  EXPECT_EQ(counts().pageable_copies, 0);
}

TEST_F(GpuCopier, ASlabThatCannotBePinnedIsCopiedAsPageableMemory) {
  Inject(Call::kHostRegister, CUDA_ERROR_OUT_OF_MEMORY, /*skip=*/1);
  const auto memory = Map();
  ASSERT_TRUE(Eventually([] { return counts().pinned_bytes == PinnedPool::kSlabBytes + kMiB; }));
  constexpr int64_t kAcross = PinnedPool::kSlabBytes - 2500;
  EXPECT_OK(StartRead(*memory, 8, kAcross).get());
  EXPECT_TRUE(Arrived(8, kAcross));
  EXPECT_EQ(counts().pageable_copies, 6);
  EXPECT_EQ(counts().batched_copies, 3);
}

TEST_F(GpuCopier, BatchesQueueBehindEachOtherAndBesideThoseOfTheOtherDirection) {
  const auto memory = Map();
  Pause pause;
  auto first = StartRead(*memory, 2);
  auto second = StartRead(*memory, 2, kMiB);
  // A pageable destination keeps the stores' thread inside the driver.
  auto third = StartRead(*memory, 1, -int64_t{kMiB});
  auto load = Copier::Start(*memory, Direction::kToEngine, {{0, kMiB, copier_->pool(2 * kMiB), 1}});
  EXPECT_TRUE(Eventually([] { return counts().batches == 3 && counts().pageable_copies == 1; }));
  EXPECT_TRUE(StaysPending(first));
  pause.End();
  for (auto* result : {&first, &second, &third, &load}) EXPECT_OK(result->get());
  EXPECT_TRUE(Arrived(2) && Arrived(2, kMiB));
}

TEST_F(GpuCopier, ALongListIsSubmittedInBatchesOfBoundedLength) {
  EXPECT_OK(StartRead(*Map(), 2500).get());
  EXPECT_TRUE(Arrived(2500));
  EXPECT_EQ(counts().batches, 3);
  EXPECT_EQ(counts().descriptors(), 2500);
}

TEST_F(GpuCopier, AGpuThatRefusesBatchesIsServedRangeByRange) {
  Inject(Call::kBatch, CUDA_ERROR_NOT_SUPPORTED);
  const auto memory = Map();
  EXPECT_OK(StartRead(*memory, 1500).get());
  EXPECT_OK(StartRead(*memory, 5, 2 * kMiB).get());
  EXPECT_TRUE(Arrived(1500));
  EXPECT_EQ(counts().single_copies, 1505);
}

TEST_F(GpuCopier, AGpuThatRefusesStridedBatchesGetsEachStridedCopyByItself) {
  const auto memory = Map();
  EXPECT_OK(Copier::Start(*memory, Direction::kToEngine, {{0, kMiB, copier_->pool(), 8, 32, 8, 8}})
                .get());
  EXPECT_EQ(counts().strided_batches, 1);
  Inject(Call::kStridedBatch, CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(ReadRows(*memory));
  EXPECT_TRUE(RowsArrived());
  EXPECT_OK(ReadRows(*memory));
  EXPECT_EQ(counts().strided_batches, 1);
  EXPECT_EQ(counts().strided_copies, 3);
}

TEST_F(GpuCopier, ABatchThatFailsHalfWayForAnyReasonIsCopiedAgainBySingleCalls) {
  Inject(Call::kBatch, CUDA_ERROR_UNKNOWN, /*skip=*/1);
  EXPECT_OK(StartRead(*Map(), 1500).get());
  EXPECT_TRUE(Arrived(1500));
  const GpuCopyStats stats = copier_->ipc().Stats().at(0).stores;
  EXPECT_THAT(stats.disabled_because[CopyWay::kBatch], testing::HasSubstr("CUDA_ERROR_UNKNOWN"));
  EXPECT_EQ(stats.copied_bytes[CopyWay::kSingle], 1500 * kKiB);
}

TEST_F(GpuCopier, RowsFallBackThroughEveryWay) {
  for (const Call call : {Call::kStridedBatch, Call::kTwoD, Call::kBatch}) {
    Inject(call, CUDA_ERROR_OUT_OF_MEMORY);
  }
  EXPECT_OK(ReadRows(*Map()));
  EXPECT_TRUE(RowsArrived());
  EXPECT_EQ(counts().single_copies, 32);
  EXPECT_OK(Health());
}

TEST_F(GpuCopier, ACopyThatHangsOnTheStreamIsNotAnsweredWhileItCouldStillWrite) {
  const auto memory = Map();
  CudaIpc& ipc = copier_->ipc();
  ipc.Tick(HangWatch::kCopyLimit);  // Idle time does not count.
  Pause pause;
  auto hung = StartRead(*memory, 4);
  ASSERT_TRUE(Eventually([] { return counts().batches == 1; }));
  ipc.Tick(HangWatch::kCopyLimit / 2);
  EXPECT_OK(Health());
  ipc.Tick(HangWatch::kCopyLimit / 2);
  EXPECT_TRUE(Fails(Health(), kFailed, "hangs"));
  EXPECT_TRUE(Fails(StartRead(*memory, 4, kMiB).get(), kFailed, "hangs"));
  EXPECT_TRUE(Fails(copier_->Map({Whole()}), kFailed, "hangs"));
  EXPECT_OK(ipc.liveness());
  ipc.Tick(HangWatch::kLongLimit);
  EXPECT_TRUE(Fails(ipc.liveness(), kFailed, "hangs"));
  EXPECT_TRUE(StaysPending(hung));
  pause.End();
  EXPECT_OK(hung.get());
  EXPECT_OK(ipc.liveness());
  EXPECT_EQ(counts().batches, 1);
  EXPECT_OK(StartRead(*memory, 4, kMiB).get());
}

TEST_F(GpuCopier, WaitingForThePoolsPagesIsNoHang) {
  std::atomic<int> faulting = 0;
  std::atomic<bool> slow = true;
  copier_.emplace(Sockets(), [&](Bytes) {
    ++faulting;
    while (slow) absl::SleepFor(absl::Milliseconds(1));
    return absl::OkStatus();
  });
  auto memory = Map();
  // The background thread is held in the first slab, and the copy in the second.
  auto copy = StartRead(*memory, 4, PinnedPool::kSlabBytes);
  EXPECT_TRUE(Eventually([&] { return faulting == 2; }));
  copier_->ipc().Tick(HangWatch::kLongLimit);
  EXPECT_OK(copier_->ipc().liveness());
  EXPECT_TRUE(copier_->ipc().IsBusy());
  slow = false;
  EXPECT_OK(copy.get());
  memory.reset();
  copier_.reset();
}

TEST_F(GpuCopier, CopiesBehindACallThatHangsFailAndNeverReachTheDriver) {
  const auto memory = Map();
  settings().QuirksOf(Call::kBatch).hangs = true;
  auto hung = StartRead(*memory, 4);
  EXPECT_TRUE(Eventually([] { return counts().hung_calls == 1; }));
  auto behind = StartRead(*memory, 4, kMiB);
  copier_->ipc().Tick(HangWatch::kCopyLimit);
  EXPECT_EQ(behind.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_TRUE(StaysPending(hung));
  settings().QuirksOf(Call::kBatch).hangs = false;
  EXPECT_TRUE(Fails(behind.get(), kFailed, "hangs"));
  EXPECT_OK(hung.get());
  EXPECT_OK(StartRead(*memory, 4).get());
  EXPECT_EQ(counts().batches, 2);
}

TEST_F(GpuCopier, AGpuWithOtherAddressesForHostMemoryGetsNoBatch) {
  settings().host_addresses_differ = true;
  const auto memory = Map();
  EXPECT_OK(StartRead(*memory, 4).get());
  EXPECT_TRUE(Arrived(4));
  EXPECT_OK(ReadRows(*memory));
  EXPECT_TRUE(RowsArrived());
}

TEST_F(GpuCopier, AFailedSubmissionIsAnsweredOnlyAfterWhatWasQueuedHasMoved) {
  const auto memory = Map();
  Inject(Call::kBatch, CUDA_ERROR_INVALID_VALUE, /*skip=*/1);
  Inject(Call::kCopy, CUDA_ERROR_INVALID_VALUE);
  Pause pause;
  auto result = StartRead(*memory, 1500);
  EXPECT_TRUE(Eventually([] { return counts().batches == 1; }));
  EXPECT_TRUE(StaysPending(result));
  pause.End();
  EXPECT_TRUE(Fails(result.get(), kFailed, "cuMemcpyDtoHAsync: CUDA_ERROR_INVALID_VALUE"));
  // Single calls failed too, so the batch call was not to blame.
  EXPECT_OK(StartRead(*memory, 4).get());
  EXPECT_EQ(counts().batches, 2);
}

TEST_F(GpuCopier, AFailedSingleCopyFailsItsBatch) {
  Inject(Call::kCopy, CUDA_ERROR_UNKNOWN, /*skip=*/2);
  EXPECT_TRUE(Fails(StartRead(*Map(), 4, -int64_t{kMiB}).get(), kFailed, "cuMemcpyDtoHAsync"));
}

TEST_F(GpuCopier, WithoutAWorkingEventTheStreamIsWaitedFor) {
  const auto memory = Map();
  for (const Call call : {Call::kEventCreate, Call::kEventSynchronize}) {
    Inject(call, CUDA_ERROR_OUT_OF_MEMORY);
    const int64_t at = static_cast<int64_t>(call) * kMiB;
    Pause pause;
    auto result = StartRead(*memory, 4, at);
    EXPECT_TRUE(StaysPending(result));
    pause.End();
    EXPECT_EQ(result.get().ok(), call == Call::kEventCreate);
    EXPECT_TRUE(Arrived(4, at));
  }
}

TEST_F(GpuCopier, AStickyErrorFailsItsGpuAndNoOther) {
  const EngineProcess other(kMiB, 1);
  const auto healthy = Must(copier_->Map({Copier::Region(other, cuda_.devices[1], 0, kMiB)}));
  const auto memory = Map();
  settings().fault = CUDA_ERROR_ECC_UNCORRECTABLE;
  EXPECT_TRUE(Fails(StartRead(*memory, 4).get(), kFailed, "CUDA_ERROR_ECC_UNCORRECTABLE"));
  EXPECT_TRUE(Fails(StartRead(*memory, 4).get(), kFailed, "out of service"));
  EXPECT_TRUE(Fails(copier_->Map({Whole()}), kFailed, "restart kvloft"));
  EXPECT_OK(StartRead(*healthy, 4).get());
  EXPECT_TRUE(Arrived(4));
}

TEST_F(GpuCopier, MemoryMayBeDroppedInsideItsLastAnswer) {
  auto memory = Map();
  EngineMemory& borrowed = *memory;
  Pause pause;
  borrowed.Copy(Direction::kFromEngine, {{0, 0, copier_->pool(), kKiB}},
                [memory = std::move(memory)](const absl::Status&) mutable { memory.reset(); });
  pause.End();
  EXPECT_TRUE(Eventually([] { return counts().open_handles == 0; }));
  EXPECT_TRUE(Arrived(1));
}

}  // namespace
}  // namespace kvloft
