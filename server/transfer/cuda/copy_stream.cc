#include "server/transfer/cuda/copy_stream.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "common/log.h"
#include "common/status.h"
#include "common/threads.h"
#include "server/transfer/cuda/copy_calls.h"

namespace kvloft {

absl::StatusOr<std::unique_ptr<CopyStream>> CopyStream::Create(CudaContext& context,
                                                               PinnedPool& pool,
                                                               Direction direction,
                                                               std::optional<CopyWay> forced) {
  CUstream stream = nullptr;
  KVLOFT_RETURN_IF_ERROR(context.Check(
      context.driver().stream_create(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate"));
  auto created = UnlessOutOfThreads([&]() -> absl::StatusOr<std::unique_ptr<CopyStream>> {
    return absl::WrapUnique(new CopyStream(context, pool, direction, forced, stream));
  });
  if (!created.ok()) context.driver().stream_destroy(stream);
  return created;
}

CopyStream::CopyStream(CudaContext& context, PinnedPool& pool, Direction direction,
                       std::optional<CopyWay> forced, CUstream stream)
    : context_(context),
      driver_(context.driver()),
      pool_(pool),
      direction_(direction),
      stream_(stream),
      watch_(absl::StrCat(direction == Direction::kToEngine ? "a load to " : "a store from ",
                          FormatGpuUuid(context.device().uuid))),
      stats_{.choices = DefaultChoicesFor(context)},
      waiter_(direction == Direction::kToEngine ? "cuda-load-wait" : "cuda-store-wait", 1),
      submitter_(direction == Direction::kToEngine ? "cuda-load" : "cuda-store", 1) {
  stats_.choices.forced = forced;
}

CopyStream::~CopyStream() {
  submitter_.WaitUntilIdle();
  waiter_.WaitUntilIdle();
  if (context_.MakeCurrent().ok()) driver_.stream_destroy(stream_);
}

void CopyStream::Copy(absl::Span<const DeviceRegion> regions, std::vector<CopyRange> ranges,
                      EngineMemory::Done done) {
  bool submitting = false;
  {
    MutexLock lock(mutex_);
    jobs_.push_back({regions, std::move(ranges), std::move(done)});
    submitting = std::exchange(submitting_, true);
  }
  // One task runs all the jobs, so tasks do not pile up behind a submitter that hangs.
  if (!submitting) {
    submitter_.Post([this] {
      while (std::optional<Job> job = NextJob()) Start(*std::move(job));
    });
  }
}

void CopyStream::Tick(absl::Duration elapsed) {
  watch_.Tick(elapsed);
  const absl::Status hang = watch_.health();
  if (hang.ok()) return;
  std::deque<Job> jobs;
  {
    MutexLock lock(mutex_);
    jobs.swap(jobs_);
  }
  for (Job& job : jobs) job.done(hang);
}

CopyChoices CopyStream::choices() const {
  MutexLock lock(mutex_);
  return stats_.choices;
}

GpuCopyStats CopyStream::stats() const {
  MutexLock lock(mutex_);
  return stats_;
}

void CopyStream::Adopt(const TrialResults& results) {
  Disable(results.faults);
  MutexLock lock(mutex_);
  stats_.choices.speeds[CopyChoices::SizeClassOf(results.speeds.row_bytes)] = results.speeds;
  stats_.contiguous_bytes_per_second =
      std::max(stats_.contiguous_bytes_per_second, results.contiguous_bytes_per_second);
}

void CopyStream::Disable(const ByWay<absl::Status>& faults) {
  for (const CopyWay way : kCopyWays) {
    if (faults[way].ok()) continue;
    LogWarning(FormatGpuUuid(context_.device().uuid), " no longer ",
               direction_ == Direction::kToEngine ? "loads" : "stores", " by ", kCopyWayNames[way],
               " calls, after ", faults[way].message());
    MutexLock lock(mutex_);
    stats_.choices.disabled[way] = true;
    stats_.disabled_because[way] = std::string(faults[way].message());
  }
}

std::optional<CopyStream::Job> CopyStream::NextJob() {
  MutexLock lock(mutex_);
  submitting_ = !jobs_.empty();
  if (!submitting_) return std::nullopt;
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

void CopyStream::Start(Job job) {
  absl::Status status = context_.health();
  status.Update(watch_.health());
  if (!status.ok()) return job.done(status);
  watch_.Begin();
  pool_.BeginCopy();
  status = context_.MakeCurrent();
  if (status.ok()) status = Submit(job);
  // Even after an error, part of the batch may be on the stream, so always wait for it.
  waiter_.Post([this, mark = Mark(), status, done = std::move(job.done)]() mutable {
    status.Update(Wait(mark));
    pool_.EndCopy();
    watch_.End();
    done(status);
  });
}

// What was queued before a call failed is copied twice, which is harmless. A way is given up for
// good only if others then succeed, since otherwise the fault may lie with this engine's memory.
absl::Status CopyStream::Submit(const Job& job) {
  const auto stretch_at = [this](const std::byte* host) { return pool_.Prepare(context_, host); };
  CopyChoices usable = choices();
  ByWay<absl::Status> faults;
  CopyPlan plan;
  for (bool failed = true; failed;) {
    plan = PlanCopies(job.regions, job.ranges, stretch_at, usable);
    for (const CopyWay way : kCopyWays) {
      const absl::Status status = SubmitCopies(context_, stream_, direction_, plan, way);
      failed = !status.ok();
      if (!failed) continue;
      if (way == CopyWay::kSingle || !context_.health().ok()) return status;
      faults[way] = status;
      usable.disabled[way] = true;
      break;
    }
  }
  Disable(faults);
  ByWay<uint64_t> sizes_bytes;
  for (const CopyWay way : kCopyWays) sizes_bytes[way] = plan.BytesBy(way);
  MutexLock lock(mutex_);
  for (const CopyWay way : kCopyWays) stats_.copied_bytes[way] += sizes_bytes[way];
  return absl::OkStatus();
}

CUevent CopyStream::Mark() {
  CUevent event = nullptr;
  constexpr unsigned kFlags = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
  if (driver_.event_create(&event, kFlags) != CUDA_SUCCESS) return nullptr;
  if (driver_.event_record(event, stream_) == CUDA_SUCCESS) return event;
  driver_.event_destroy(event);
  return nullptr;
}

// Returns once no copy that was queued before `mark` can move another byte.
absl::Status CopyStream::Wait(CUevent mark) {
  absl::Status status = context_.MakeCurrent();
  if (mark != nullptr) {
    status.Update(context_.Check(driver_.event_synchronize(mark), "waiting for a copy"));
    driver_.event_destroy(mark);
    if (status.ok()) return status;
  }
  // If the stream cannot be synchronised, it has been torn down with its context, whatever the
  // error says.
  const absl::Status drained =
      context_.Check(driver_.stream_synchronize(stream_), "waiting for a copy");
  if (!drained.ok()) context_.Fail(drained);
  status.Update(drained);
  return status;
}

}  // namespace kvloft
