#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <fstream>
#include <future>

#include "common/file_io.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/io_queue.h"
#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::HasSubstr;

// In two spans, as a chunk in a fragmented pool is.
std::vector<Bytes> TwoSpans(const Mapping& memory) {
  if (memory.size() == kPageBytes) return {memory.bytes()};
  return {memory.bytes().subspan(kPageBytes), memory.bytes().first(kPageBytes)};
}

absl::Status Write(Tier& tier, const ChunkInfo& chunk) {
  const Mapping memory = Must(Mapping::Anonymous(PagesFor(chunk.size_bytes) * kPageBytes));
  Scatter(BytesFor(chunk), TwoSpans(memory));
  std::promise<absl::Status> promise;
  std::future<absl::Status> result = promise.get_future();
  tier.Write(chunk,
             std::make_shared<WriteSource>(TwoSpans(memory), Checksum(chunk, TwoSpans(memory))),
             [promise = std::move(promise)](absl::StatusOr<std::unique_ptr<TierPin>> hold) mutable {
               if (hold.ok()) *hold = nullptr;
               promise.set_value(hold.status());
             });
  return result.get();
}

// Fails unless the bytes and the checksum are right.
absl::Status Read(Tier& tier, const ChunkInfo& chunk) {
  const Mapping memory = Must(Mapping::Anonymous(PagesFor(chunk.size_bytes) * kPageBytes));
  std::promise<absl::StatusOr<ReadResult>> promise;
  std::future<absl::StatusOr<ReadResult>> result = promise.get_future();
  tier.Read(chunk.id, TwoSpans(memory),
            [promise = std::move(promise)](absl::StatusOr<ReadResult> label) mutable {
              promise.set_value(std::move(label));
            });
  const absl::StatusOr<ReadResult> label = result.get();
  if (!label.ok()) return label.status();
  const bool right = Gather(TwoSpans(memory), chunk.size_bytes) == BytesFor(chunk) &&
                     label->checksum == Checksum(chunk, TwoSpans(memory)) &&
                     label->verified_bytes == chunk.size_bytes;
  return right ? absl::OkStatus() : absl::UnknownError("wrong bytes");
}

class DiskTest : public testing::TestWithParam<IoEngine> {
 protected:
  Tier& Open(std::vector<std::string> paths, uint64_t size_bytes) {
    tier_ = nullptr;
    tier_ =
        Must(OpenDiskTier({.paths = std::move(paths), .size_bytes = size_bytes, .io = GetParam()}));
    return *tier_;
  }

  TempFolder folder_;
  std::unique_ptr<Tier> tier_;
};

INSTANTIATE_TEST_SUITE_P(Engines, DiskTest, testing::Values(IoEngine::kAuto, IoEngine::kThreads),
                         [](const auto& info) { return info.index == 0 ? "Auto" : "Threads"; });

TEST_P(DiskTest, ServesChunksOfEverySizeAfterARestart) {
  const std::vector chunks = {TestChunk(1), TestChunk(2, 4097), TestChunk(3, 9 * kMiB + 5)};
  Open({folder_.path()}, 16 * kMiB);
  for (const ChunkInfo& chunk : chunks) ASSERT_OK(Write(*tier_, chunk));
  Open({folder_.path()}, 16 * kMiB);
  for (const ChunkInfo& chunk : chunks) EXPECT_OK(Read(*tier_, chunk));
  EXPECT_TRUE(absl::IsNotFound(Read(*tier_, TestChunk(4))));
}

TEST_P(DiskTest, WritesTheFilledPartOfAChunkAndCommitsItOnlyOnceItIsComplete) {
  Open({folder_.path()}, 4 * kMiB);
  const ChunkInfo chunk = TestChunk(1, 3 * kMiB);
  const std::vector<std::byte> bytes = BytesFor(chunk);
  const Mapping memory = Must(Mapping::Anonymous(chunk.size_bytes));
  const auto source = std::make_shared<WriteSource>(std::vector{memory.bytes()});
  std::promise<absl::Status> written;
  std::future<absl::Status> result = written.get_future();
  tier_->Write(
      chunk, source,
      [written = std::move(written)](absl::StatusOr<std::unique_ptr<TierPin>> pin) mutable {
        if (pin.ok()) *pin = nullptr;
        written.set_value(pin.status());
      });

  std::copy_n(bytes.begin(), kMiB + 5, memory.data());
  source->Advance(kMiB + 5);
  const UniqueFd file = Must(OpenDataFile(folder_ / "kvloft.data", true)).fd;
  const Mapping back = Must(Mapping::Anonymous(kMiB));
  EXPECT_TRUE(Eventually([&] {
    return ReadAt(file.get(), 0, back.bytes()).ok() &&
           std::equal(back.data(), back.data() + kMiB, bytes.begin());
  }));
  EXPECT_FALSE(tier_->Contains(chunk.id));

  std::ranges::copy(absl::MakeSpan(bytes).subspan(kMiB + 5), memory.data() + kMiB + 5);
  source->Complete(Checksum(chunk, {memory.bytes()}));
  EXPECT_OK(result.get());
  EXPECT_OK(Read(*tier_, chunk));
}

TEST_P(DiskTest, StaysWithinItsSizeAndForgetsWhatItEvicted) {
  Open({folder_.path()}, 8 * kPageBytes);
  for (int number = 0; number < 40; ++number) ASSERT_OK(Write(*tier_, TestChunk(number)));
  tier_->Discard(TestChunk(39).id);
  const TierState state = Open({folder_.path()}, 8 * kPageBytes).State();
  EXPECT_EQ(state.chunks, 7U);
  EXPECT_EQ(state.damaged_at_start, 0U);
  for (int number = 32; number < 39; ++number) EXPECT_OK(Read(*tier_, TestChunk(number)));
  EXPECT_EQ(std::filesystem::file_size(folder_ / "kvloft.data"), 8 * kPageBytes);
}

TEST_P(DiskTest, SpreadsOverDrivesAndFindsChunksWhenTheDrivesChange) {
  Open({folder_ / "a", folder_ / "b"}, 2 * kMiB);
  for (int number = 0; number < 100; ++number) ASSERT_OK(Write(*tier_, TestChunk(number)));
  Open({folder_ / "c", folder_ / "b", folder_ / "a"}, 3 * kMiB);
  for (int number = 0; number < 100; ++number) EXPECT_OK(Read(*tier_, TestChunk(number)));
  EXPECT_NEAR(Open({folder_ / "a"}, kMiB).State().chunks, 50, 20);
}

TEST_P(DiskTest, AFileTruncatedUnderItIsDataLossAndWritingGoesOn) {
  Open({folder_.path()}, kMiB);
  ASSERT_OK(Write(*tier_, TestChunk(1, 3 * kPageBytes)));
  std::filesystem::resize_file(folder_ / "kvloft.data", 5000);
  EXPECT_TRUE(absl::IsDataLoss(Read(*tier_, TestChunk(1, 3 * kPageBytes))));
  ASSERT_OK(Write(*tier_, TestChunk(2)));
  EXPECT_OK(Read(*tier_, TestChunk(2)));
}

TEST(Disk, OptionsThatCannotWorkNameTheFix) {
  const TempFolder folder;
  const auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(OpenDiskTier({.paths = {folder.path()}, .size_bytes = kGiB << 20}), kInvalid,
                    "free but size is 1 PiB; lower size"));
  EXPECT_TRUE(
      Fails(OpenDiskTier({.paths = {folder / "kvloft.data/below"}}), kInvalid, "choose a path"));
}

TEST(Disk, AMistakeOnOneDriveEndsTheStartButAnUnusablePathDoesNot) {
  const TempFolder folder;
  DiskOptions options{.paths = {folder / "a", folder / "b"}, .size_bytes = kMiB};
  std::ofstream(folder / "b") << "a file";
  const TierState state = Must(OpenDiskTier(options))->State();
  EXPECT_TRUE(state.healthy && state.drives[0].healthy && !state.drives[1].healthy);
  std::filesystem::remove(folder / "b");
  const auto other = Must(OpenDiskTier({.paths = {folder / "b"}, .size_bytes = kMiB}));
  EXPECT_TRUE(Fails(OpenDiskTier(options), absl::StatusCode::kAlreadyExists, "in use"));
  options.paths[1] = folder.path();
  EXPECT_TRUE(Fails(OpenDiskTier(options), absl::StatusCode::kInvalidArgument, "not kvloft's"));
}

FormerVolumes Always(const Volume& volume) {
  return [volume](const std::string& /*folder*/) { return std::optional(volume); };
}

TEST(Disk, AnUnusablePathIsAFaultIfAnEarlierRunHasUsedIt) {
  const TempFolder folder;
  std::ofstream(folder / "a") << "a file";
  const auto tier = Must(OpenDiskTier({.paths = {folder / "a"},
                                       .size_bytes = kMiB,
                                       .former_volumes = Always(Must(Volume::Of(folder / "a")))}));
  EXPECT_FALSE(tier->State().healthy);
  EXPECT_TRUE(absl::IsUnavailable(Write(*tier, TestChunk(1))));
}

TEST(Disk, MakesNothingWhereAnEarlierRunFoundAnotherVolumeMounted) {
  const TempFolder folder;
  const Volume former{1, std::filesystem::canonical(folder.path()), "/kv"};
  const auto tier = Must(OpenDiskTier(
      {.paths = {folder / "kv"}, .size_bytes = kMiB, .former_volumes = Always(former)}));
  EXPECT_THAT(tier->State().last_error, HasSubstr("is not mounted"));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

std::shared_ptr<const RetentionRules> RulesAfterAPurge() {
  const auto purges = std::make_shared<PurgeLedger>();
  purges->Add({PurgeRecord{.run = 1}});
  return std::make_shared<RetentionRules>(RetentionRules{.purges = purges});
}

TEST(Disk, ALateDriveReportsItsPurgesAndServesOnceItHasBeenMet) {
  const TempFolder folder;
  const std::shared_ptr<const RetentionRules> rules = RulesAfterAPurge();
  ChunkInfo chunk = TestChunk(1);
  chunk.origin = rules->NewOrigin(1, 1);
  auto tier = Must(OpenDiskTier({.paths = {folder / "aside"}, .size_bytes = kMiB}));
  tier->SetRules(rules);
  ASSERT_OK(Write(*tier, chunk));
  std::promise<absl::Status> scrubbed;
  tier->EraseDead([&](const absl::Status& status) { scrubbed.set_value(status); });
  ASSERT_OK(scrubbed.get_future().get());

  tier = nullptr;
  std::filesystem::create_directory_symlink(folder / "late", folder / "link");
  std::atomic<int> stored = 0;
  tier = Must(OpenDiskTier({.paths = {folder / "a", folder / "link"}, .size_bytes = 2 * kMiB}));
  PlaceList places;
  const auto meet = [&](size_t drive) {
    places.Meet(tier->Places()[drive]);
    tier->SetRules(std::make_shared<RetentionRules>(
        RetentionRules{.places = std::make_shared<PlaceList>(places)}));
  };
  meet(0);
  tier->Observe([&](const ChunkId&, Change change) { stored += change == Change::kStored; });
  const uint64_t window_bytes = tier->State().window_bytes;
  std::filesystem::rename(folder / "aside", folder / "late");
  ASSERT_TRUE(Eventually([&] { return tier->Places()[1].identified(); }));
  EXPECT_EQ(*tier->Places()[1].purges, *rules->purges);
  EXPECT_FALSE(tier->Contains(chunk.id));
  meet(1);
  ASSERT_TRUE(Eventually([&] { return stored == 1; }));
  EXPECT_EQ(tier->State().window_bytes, 2 * window_bytes);
  EXPECT_OK(Read(*tier, chunk));
}

// Runs a function before each request.
class InterruptedDevice final : public Device {
 public:
  InterruptedDevice(std::unique_ptr<Device> device, std::function<void()> interrupt)
      : device_(std::move(device)), interrupt_(std::move(interrupt)) {}
  void Submit(IoRequest request) override {
    interrupt_();
    device_->Submit(std::move(request));
  }
  std::string Describe() const override { return device_->Describe(); }

 private:
  const std::unique_ptr<Device> device_;
  const std::function<void()> interrupt_;
};

TEST(Disk, AChunkThatIsPurgedWhileItIsWrittenEndsAsAborted) {
  const TempFolder folder;
  std::unique_ptr<Tier> tier;
  const auto wrap = [&](std::unique_ptr<Device> device) {
    return std::make_unique<InterruptedDevice>(std::move(device),
                                               [&] { tier->SetRules(RulesAfterAPurge()); });
  };
  tier = Must(OpenDiskTier({.paths = {folder.path()}, .size_bytes = kMiB, .wrap_device = wrap}));
  EXPECT_TRUE(absl::IsAborted(Write(*tier, TestChunk(1))));
  EXPECT_EQ(tier->State().drives[0].errors, 0U);
}

// As the default seccomp profiles of containerd and Docker do, but for the calling thread only.
bool ForbidUring() {
  std::array<sock_filter, 4> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(Disk, FallsBackToThreadsWhereUringIsForbidden) {
  std::jthread([] {
    if (!ForbidUring()) GTEST_SKIP() << "this kernel has no seccomp filters";
    const TempFolder folder;
    DiskOptions options{.paths = {folder.path()}, .size_bytes = kMiB, .io = IoEngine::kUring};
    EXPECT_TRUE(Fails(OpenDiskTier(options), absl::StatusCode::kInvalidArgument, "io=threads"));
    options.io = IoEngine::kAuto;
    const auto tier = Must(OpenDiskTier(options));
    EXPECT_THAT(tier->State().detail, HasSubstr("threads"));
    ASSERT_OK(Write(*tier, TestChunk(1)));
    EXPECT_OK(Read(*tier, TestChunk(1)));
  }).join();
}

TEST(IoQueue, ReadsStartAsEarlierOnesEnd) {
  IoQueue queue(64);
  const Mapping memory = Must(Mapping::Anonymous(IoQueue::kReadBytes / 2));
  for (int i = 0; i < 3; ++i) queue.Add({.bytes = memory.bytes()});
  EXPECT_TRUE(queue.Start(absl::UnixEpoch()) && queue.Start(absl::UnixEpoch()));
  EXPECT_FALSE(queue.Start(absl::UnixEpoch()));
  queue.Finish({.bytes = memory.bytes()}, absl::UnixEpoch());
  EXPECT_TRUE(queue.Start(absl::UnixEpoch()));
}

TEST(IoQueue, ChunksOfDifferentSizesTakeTurns) {
  IoQueue queue(64);
  for (const char name : std::string("LMNOab")) {
    queue.Add(
        {.offset_bytes = static_cast<uint64_t>(name), .chunk_bytes = name < 'a' ? kGiB : kMiB});
  }
  std::string order;
  while (const auto request = queue.Start(absl::UnixEpoch())) {
    order += static_cast<char>(request->offset_bytes);
  }
  EXPECT_EQ(order, "aLbMNO");
}

TEST(IoQueue, WritesTrickleWhileThereAreReadsAndNeitherStarves) {
  IoQueue queue(64);
  const Mapping memory = Must(Mapping::Anonymous(kMiB));
  for (int i = 0; i < 20; ++i) queue.Add({.write = true, .bytes = memory.bytes()});
  for (int i = 0; i < 3; ++i) queue.Add({.bytes = memory.bytes()});
  absl::Time now = absl::UnixEpoch();
  const auto start_all = [&] {
    std::string order;
    while (const std::optional<IoRequest> request = queue.Start(now)) order += "rw"[request->write];
    return order;
  };
  EXPECT_EQ(start_all(), "wrrrw");
  for (int i = 0; i < 3; ++i) queue.Finish({.bytes = memory.bytes()}, now);
  now += IoQueue::kTrickleAfterRead / 2;
  EXPECT_EQ(start_all(), "");
  now += IoQueue::kTrickleAfterRead;
  EXPECT_EQ(start_all(), std::string(18, 'w'));
}

// Reads and writes end at once, and a client reads again after `gap`. Returns the bytes written in
// a second. It asks the queue only when a read is due or the queue's pause ends.
uint64_t WrittenBetweenReads(absl::Duration gap, uint64_t write_bytes, uint64_t most_bytes) {
  IoQueue queue(64);
  const Mapping memory = Must(Mapping::Anonymous(write_bytes));
  for (uint64_t queued = 0; queued < most_bytes; queued += write_bytes) {
    queue.Add({.write = true, .bytes = memory.bytes()});
  }
  uint64_t written_bytes = 0;
  absl::Time next_read = absl::UnixEpoch();
  for (absl::Time now = next_read; now < absl::FromUnixSeconds(1);) {
    if (now == next_read) queue.Add({}), next_read += gap;
    while (const std::optional<IoRequest> request = queue.Start(now)) {
      written_bytes += request->bytes.size();
      queue.Finish(*request, now);
    }
    now = std::min(next_read, now + queue.Pause(now).value_or(gap));
  }
  return written_bytes;
}

TEST(IoQueue, WritesOfAnySizeArePacedBetweenCloseReadsOnly) {
  const uint64_t paced_bytes = IoQueue::kPacedBytesPerSecond;
  for (const uint64_t write_bytes : {64 * kKiB, kMiB}) {
    EXPECT_NEAR(WrittenBetweenReads(IoQueue::kPaceAfterRead / 2, write_bytes, 2 * paced_bytes),
                paced_bytes, 3 * kMiB);
    EXPECT_EQ(WrittenBetweenReads(absl::Seconds(2), write_bytes, 2 * paced_bytes), 2 * paced_bytes);
  }
}

// Writes to memory end long before their pause does, so only the device's timer can start the next.
TEST_P(DiskTest, PacedWritesGoOnWithNothingElseToWakeTheirDrive) {
  const TempFolder folder("/dev/shm");
  const Mapping memory = Must(Mapping::Anonymous(kMiB));
  std::ofstream(folder / "file") << std::string(kMiB, 'x');
  std::atomic<int> ended = 0;
  const std::unique_ptr<Device> device = Must(OpenDevice(folder / "file", GetParam()));
  for (int round = 1; round <= 20; ++round) {
    const auto write = [&](const absl::Status& /*read*/) {
      for (int i = 0; i < 4; ++i) {
        device->Submit({.write = true,
                        .bytes = memory.bytes(),
                        .done = [&](const absl::Status& status) { ended += status.ok() ? 1 : 0; }});
      }
    };
    device->Submit({.bytes = memory.bytes().first(kPageBytes), .done = write});
    ASSERT_TRUE(Eventually([&] { return ended == 4 * round; }));
  }
}

}  // namespace
}  // namespace kvloft
