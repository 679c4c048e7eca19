#include "server/transfer/cuda/copy_trials.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/mapping.h"
#include "common/size.h"
#include "common/status.h"
#include "server/transfer/cuda/copy_calls.h"
#include "server/transfer/cuda/copy_plan.h"

namespace kvloft {
namespace {

// A trial takes about 100 us at the speed of PCIe, which is long beside the start of a copy.
constexpr uint64_t kTrialBytes = 4 * kMiB;
constexpr uint64_t kMaxTrialRows = 512;
// The gap between rows on the GPU stops the driver from joining them, and shows a stray write.
constexpr uint64_t kTrialGapBytes = 4 * kKiB;
// The quickest round counts, because whatever else the machine does can only slow one down.
constexpr int kTrialRounds = 3;

// The buffers, the stream and the events for the trials of one size in one direction.
class TrialRig {
 public:
  TrialRig(CudaContext& context, Direction direction, uint64_t row_bytes, HangWatch& watch)
      : context_(context),
        driver_(context.driver()),
        direction_(direction),
        watch_(watch),
        row_bytes_(row_bytes),
        pitch_bytes_(row_bytes + kTrialGapBytes),
        rows_(std::min(kTrialBytes / row_bytes, kMaxTrialRows) / CopySpeeds::kRowCounts.back() *
              CopySpeeds::kRowCounts.back()) {}
  TrialRig(const TrialRig&) = delete;
  TrialRig& operator=(const TrialRig&) = delete;

  ~TrialRig() {
    if (stream_ != nullptr) {
      driver_.stream_synchronize(stream_);
      driver_.stream_destroy(stream_);
    }
    for (CUevent event : {began_, ended_}) {
      if (event != nullptr) driver_.event_destroy(event);
    }
    if (pinned_) driver_.mem_host_unregister(host_.data());
    if (device_ != 0) driver_.mem_free(device_);
  }

  absl::Status Allocate() {
    KVLOFT_RETURN_IF_ERROR(
        context_.Check(driver_.mem_alloc(&device_, spread_bytes()), "cuMemAlloc"));
    const uint64_t host_bytes = 2 * spread_bytes() + dense_bytes();
    KVLOFT_ASSIGN_OR_RETURN(host_, Mapping::Anonymous(host_bytes));
    FillPatterns();
    KVLOFT_RETURN_IF_ERROR(context_.Check(driver_.mem_host_register(host_.data(), host_bytes, 0),
                                          "cuMemHostRegister"));
    pinned_ = true;
    for (CUevent* event : {&began_, &ended_}) {
      KVLOFT_RETURN_IF_ERROR(
          context_.Check(driver_.event_create(event, CU_EVENT_BLOCKING_SYNC), "cuEventCreate"));
    }
    return context_.Check(driver_.stream_create(&stream_, CU_STREAM_NON_BLOCKING),
                          "cuStreamCreate");
  }

  // Returns the speed of `way`, with `rows` rows in each strided copy. Wrong bytes give DataLoss,
  // and a call that the driver refuses gives Unimplemented.
  absl::StatusOr<double> Try(CopyWay way, uint64_t rows) {
    const bool to_engine = direction_ == Direction::kToEngine;
    // This waits for what a failed call may have left on the stream, before its buffer is cleared.
    KVLOFT_RETURN_IF_ERROR(Drain());
    std::memset(work(), 0, spread_bytes());
    KVLOFT_RETURN_IF_ERROR(CopyWhole(Direction::kToEngine, to_engine ? work() : spread()));
    CopyPlan plan = PlanFor(way, rows, to_engine ? dense() : work());
    KVLOFT_ASSIGN_OR_RETURN(const double speed, Time(plan, way));
    if (to_engine) KVLOFT_RETURN_IF_ERROR(CopyWhole(Direction::kFromEngine, work()));
    const bool exact = to_engine ? std::memcmp(work(), spread(), spread_bytes()) == 0
                                 : std::memcmp(work(), dense(), dense_bytes()) == 0;
    if (exact) return speed;
    return absl::DataLossError(absl::StrCat("pieces of ", row_bytes_, " bytes that were copied by ",
                                            kCopyWayNames[way], " calls came back wrong"));
  }

  absl::StatusOr<double> TimeContiguousCopy() {
    CopyPlan plan;
    plan.single.Add(device_, work(), dense_bytes());
    return Time(plan, CopyWay::kSingle);
  }

 private:
  uint64_t dense_bytes() const { return rows_ * row_bytes_; }
  uint64_t spread_bytes() const { return rows_ * pitch_bytes_; }
  // The host has three buffers: one to copy into, the rows as they lie on the GPU, with zeros
  // between them, and the rows back to back.
  std::byte* work() const { return host_.data(); }
  std::byte* spread() const { return work() + spread_bytes(); }
  std::byte* dense() const { return spread() + spread_bytes(); }

  // No two words of the pattern are equal, so a misplaced row shows.
  void FillPatterns() {
    for (uint64_t at = 0; at < dense_bytes(); at += sizeof at) {
      const uint64_t word = (at + 1) * 0x9e3779b97f4a7c15;
      std::memcpy(dense() + at, &word, sizeof word);
    }
    for (uint64_t row = 0; row < rows_; ++row) {
      std::memcpy(spread() + row * pitch_bytes_, dense() + row * row_bytes_, row_bytes_);
    }
  }

  CopyPlan PlanFor(CopyWay way, uint64_t rows, std::byte* host) const {
    std::vector<DmaRange> ranges;
    for (uint64_t row = 0; row < rows_; row += rows) {
      ranges.push_back({.pinned = true,
                        .device = device_ + row * pitch_bytes_,
                        .host = host + row * row_bytes_,
                        .size_bytes = row_bytes_,
                        .rows = rows,
                        .device_pitch_bytes = pitch_bytes_,
                        .host_pitch_bytes = row_bytes_});
    }
    CopyPlan plan;
    AddToPlan(ranges, {.batches = true, .max_pitch_bytes = pitch_bytes_, .forced = way}, plan);
    return plan;
  }

  absl::Status Drain() { return context_.Check(driver_.stream_synchronize(stream_), "a trial"); }

  absl::Status CopyWhole(Direction direction, std::byte* host) {
    CopyPlan plan;
    plan.single.Add(device_, host, spread_bytes());
    KVLOFT_RETURN_IF_ERROR(SubmitCopies(context_, stream_, direction, plan, CopyWay::kSingle));
    return Drain();
  }

  // The stream is idle when the first event is recorded, so the time includes that of the calls.
  absl::StatusOr<double> Time(CopyPlan& plan, CopyWay way) {
    double speed = 0;
    for (int round = 0; round < kTrialRounds; ++round) {
      KVLOFT_RETURN_IF_ERROR(
          context_.Check(driver_.event_record(began_, stream_), "cuEventRecord"));
      absl::Status submitted = SubmitCopies(context_, stream_, direction_, plan, way);
      if (absl::IsResourceExhausted(submitted)) return submitted;
      if (!submitted.ok()) return absl::UnimplementedError(submitted.message());
      KVLOFT_RETURN_IF_ERROR(
          context_.Check(driver_.event_record(ended_, stream_), "cuEventRecord"));
      KVLOFT_RETURN_IF_ERROR(context_.Check(driver_.event_synchronize(ended_), "a trial"));
      watch_.Progress();
      float elapsed_ms = 0;
      KVLOFT_RETURN_IF_ERROR(context_.Check(driver_.event_elapsed_time(&elapsed_ms, began_, ended_),
                                            "cuEventElapsedTime"));
      // Events have a resolution of about half a microsecond.
      speed =
          std::max(speed, 1e3 * static_cast<double>(dense_bytes()) / std::max(elapsed_ms, 5e-4F));
    }
    return speed;
  }

  CudaContext& context_;
  const CudaDriver& driver_;
  const Direction direction_;
  HangWatch& watch_;
  const uint64_t row_bytes_;
  const uint64_t pitch_bytes_;
  const uint64_t rows_;  // It is a multiple of each of kRowCounts, and so of the pattern's word.
  CUdeviceptr device_ = 0;
  Mapping host_;
  bool pinned_ = false;
  CUevent began_ = nullptr;
  CUevent ended_ = nullptr;
  CUstream stream_ = nullptr;
};

// A way that is not strided copies each row by itself, so one trial stands for every count of rows.
absl::Status TryEachRowCount(TrialRig& rig, CopyWay way, CopySpeeds& speeds) {
  double speed = 0;
  for (size_t index = 0; index < CopySpeeds::kRowCounts.size(); ++index) {
    const uint64_t rows = CopySpeeds::kRowCounts[index];
    if (IsStrided(way) == (rows > 1)) {
      KVLOFT_ASSIGN_OR_RETURN(speed, rig.Try(way, rows));
    }
    speeds.bytes_per_second[index][way] = speed;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TrialResults> RunCopyTrials(CudaContext& context, Direction direction,
                                           uint64_t row_bytes, const CopyChoices& choices,
                                           HangWatch& watch) {
  static_assert(kTrialBytes / CopyChoices::kLargePieceBytes >= CopySpeeds::kRowCounts.back());
  TrialResults results{.speeds = {.row_bytes = std::min(row_bytes, CopyChoices::kLargePieceBytes)}};
  TrialRig rig(context, direction, results.speeds.row_bytes, watch);
  KVLOFT_RETURN_IF_ERROR(rig.Allocate());
  const absl::Status single = TryEachRowCount(rig, CopyWay::kSingle, results.speeds);
  if (absl::IsDataLoss(single)) context.Fail(single);
  KVLOFT_RETURN_IF_ERROR(single);
  KVLOFT_ASSIGN_OR_RETURN(results.contiguous_bytes_per_second, rig.TimeContiguousCopy());
  for (const CopyWay way : {CopyWay::kTwoD, CopyWay::kBatch, CopyWay::kStridedBatch}) {
    if (!choices.Allows(way)) continue;
    const absl::Status status = TryEachRowCount(rig, way, results.speeds);
    if (absl::IsDataLoss(status) || absl::IsUnimplemented(status)) {
      results.faults[way] = status;
    } else {
      results.interruption.Update(status);
    }
  }
  return results;
}

}  // namespace kvloft
