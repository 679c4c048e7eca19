#include "server/transfer/cuda/copy_stream.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "common/log.h"
#include "common/status.h"
#include "common/threads.h"

namespace kvloft {
namespace {

// Drivers are reported to crash on a batch of tens of thousands of copies.
constexpr size_t kMaxBatchCopies = 1024;
// Ask for the copy engines, because a copy kernel would be time-sliced against the engine's
// kernels.
constexpr unsigned kOnCopyEngines = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;

CopyAbilities AbilitiesOf(const CudaContext& context) {
  const CudaDriver& driver = context.driver();
  const bool has_call =
      driver.memcpy_batch_async_v12 != nullptr || driver.memcpy_batch_async_v13 != nullptr;
  // A batch passes host addresses to the GPU unchanged, whereas the other calls translate them.
  const bool same_addresses =
      context.Attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0;
  const uint64_t max_pitch_bytes = context.Attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH);
  return {.batches = has_call && same_addresses, .max_pitch_bytes = max_pitch_bytes};
}

CUDA_MEMCPY3D_BATCH_OP BatchEntryOf(const DmaRange& range, bool to_engine) {
  const auto operand = [](CUdeviceptr address, uint64_t pitch_bytes) {
    return CUmemcpy3DOperand{.type = CU_MEMCPY_OPERAND_TYPE_POINTER,
                             .op = {.ptr = {.ptr = address, .rowLength = pitch_bytes}}};
  };
  const auto device = operand(range.device, range.device_pitch_bytes);
  const auto host = operand(reinterpret_cast<CUdeviceptr>(range.host), range.host_pitch_bytes);
  return {.src = to_engine ? host : device,
          .dst = to_engine ? device : host,
          .extent = {.width = range.size_bytes, .height = range.rows, .depth = 1},
          .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
          .flags = kOnCopyEngines};
}

CUDA_MEMCPY2D TwoDimensionalCopyOf(const DmaRange& range, bool to_engine) {
  CUDA_MEMCPY2D rows = to_engine ? CUDA_MEMCPY2D{.srcMemoryType = CU_MEMORYTYPE_HOST,
                                                 .srcHost = range.host,
                                                 .srcPitch = range.host_pitch_bytes,
                                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                                 .dstDevice = range.device,
                                                 .dstPitch = range.device_pitch_bytes}
                                 : CUDA_MEMCPY2D{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                                 .srcDevice = range.device,
                                                 .srcPitch = range.device_pitch_bytes,
                                                 .dstMemoryType = CU_MEMORYTYPE_HOST,
                                                 .dstHost = range.host,
                                                 .dstPitch = range.host_pitch_bytes};
  rows.WidthInBytes = range.size_bytes;
  rows.Height = range.rows;
  return rows;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CopyStream>> CopyStream::Create(CudaContext& context,
                                                               PinnedPool& pool,
                                                               Direction direction) {
  CUstream stream = nullptr;
  KVLOFT_RETURN_IF_ERROR(context.Check(
      context.driver().stream_create(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate"));
  auto created = UnlessOutOfThreads([&]() -> absl::StatusOr<std::unique_ptr<CopyStream>> {
    return absl::WrapUnique(new CopyStream(context, pool, direction, stream));
  });
  if (!created.ok()) context.driver().stream_destroy(stream);
  return created;
}

CopyStream::CopyStream(CudaContext& context, PinnedPool& pool, Direction direction, CUstream stream)
    : context_(context),
      driver_(context.driver()),
      pool_(pool),
      to_engine_(direction == Direction::kToEngine),
      stream_(stream),
      abilities_(AbilitiesOf(context)),
      strided_batches_(abilities_.batches && (driver_.memcpy_3d_batch_async_v12 != nullptr ||
                                              driver_.memcpy_3d_batch_async_v13 != nullptr)),
      waiter_(to_engine_ ? "cuda-load-wait" : "cuda-store-wait", 1),
      submitter_(to_engine_ ? "cuda-load" : "cuda-store", 1) {}

CopyStream::~CopyStream() {
  submitter_.WaitUntilIdle();
  waiter_.WaitUntilIdle();
  if (context_.MakeCurrent().ok()) driver_.stream_destroy(stream_);
}

void CopyStream::Copy(absl::Span<const DeviceRegion> regions, std::vector<CopyRange> ranges,
                      EngineMemory::Done done) {
  submitter_.Post([this, regions, ranges = std::move(ranges), done = std::move(done)]() mutable {
    pool_.BeginCopy();
    absl::Status status = context_.health();
    status.Update(context_.MakeCurrent());
    const auto stretch_at = [this](const std::byte* host) { return pool_.Prepare(context_, host); };
    if (status.ok()) status = Submit(PlanCopies(regions, ranges, stretch_at, abilities_));
    // Even after an error, part of the batch may be on the stream, so always wait for it.
    waiter_.Post([this, mark = Mark(), status, done = std::move(done)]() mutable {
      status.Update(Wait(mark));
      pool_.EndCopy();
      done(status);
    });
  });
}

absl::Status CopyStream::Submit(CopyPlan plan) {
  for (size_t first = 0; first < plan.batched.size(); first += kMaxBatchCopies) {
    const size_t count = std::min(kMaxBatchCopies, plan.batched.size() - first);
    KVLOFT_RETURN_IF_ERROR(abilities_.batches ? SubmitBatch(plan.batched, first, count)
                                              : SubmitEach(plan.batched, first, count));
  }
  for (size_t first = 0; first < plan.strided.size(); first += kMaxBatchCopies) {
    const auto ranges = absl::MakeSpan(plan.strided).subspan(first, kMaxBatchCopies);
    KVLOFT_RETURN_IF_ERROR(strided_batches_ ? SubmitStridedBatch(ranges)
                                            : SubmitEachStrided(ranges));
  }
  return SubmitEach(plan.single, 0, plan.single.size());
}

absl::Status CopyStream::SubmitBatch(PlainCopies& copies, size_t first, size_t count) {
  CUdeviceptr* to = &(to_engine_ ? copies.devices : copies.hosts)[first];
  CUdeviceptr* from = &(to_engine_ ? copies.hosts : copies.devices)[first];
  size_t* sizes = &copies.sizes[first];
  CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                .flags = kOnCopyEngines};
  size_t first_index = 0;
  size_t failed_index = 0;
  const CUresult result =
      driver_.memcpy_batch_async_v13 != nullptr
          ? driver_.memcpy_batch_async_v13(to, from, sizes, count, &attributes, &first_index, 1,
                                           stream_)
          : driver_.memcpy_batch_async_v12(to, from, sizes, count, &attributes, &first_index, 1,
                                           &failed_index, stream_);
  if (result != CUDA_ERROR_NOT_SUPPORTED) return context_.Check(result, "cuMemcpyBatchAsync");
  LogWarning("this GPU does not support cuMemcpyBatchAsync; copying range by range");
  abilities_.batches = false;
  return SubmitEach(copies, first, count);
}

absl::Status CopyStream::SubmitEach(const PlainCopies& copies, size_t first, size_t count) {
  for (size_t i = first; i < first + count; ++i) {
    void* host = reinterpret_cast<void*>(copies.hosts[i]);
    const CUresult result =
        to_engine_ ? driver_.memcpy_htod_async(copies.devices[i], host, copies.sizes[i], stream_)
                   : driver_.memcpy_dtoh_async(host, copies.devices[i], copies.sizes[i], stream_);
    KVLOFT_RETURN_IF_ERROR(
        context_.Check(result, to_engine_ ? "cuMemcpyHtoDAsync" : "cuMemcpyDtoHAsync"));
  }
  return absl::OkStatus();
}

absl::Status CopyStream::SubmitStridedBatch(absl::Span<const DmaRange> ranges) {
  std::vector<CUDA_MEMCPY3D_BATCH_OP> copies;
  copies.reserve(ranges.size());
  for (const DmaRange& range : ranges) copies.push_back(BatchEntryOf(range, to_engine_));
  size_t failed_index = 0;
  const CUresult result =
      driver_.memcpy_3d_batch_async_v13 != nullptr
          ? driver_.memcpy_3d_batch_async_v13(copies.size(), copies.data(), 0, stream_)
          : driver_.memcpy_3d_batch_async_v12(copies.size(), copies.data(), &failed_index, 0,
                                              stream_);
  absl::Status status = context_.Check(result, "cuMemcpy3DBatchAsync");
  // Unlike those of the older call, this call's limits on pitches are undocumented, so we fall back
  // on an invalid value too. Any part of the batch that was queued is copied twice, which is
  // harmless.
  if (result != CUDA_ERROR_NOT_SUPPORTED && result != CUDA_ERROR_INVALID_VALUE) return status;
  LogWarning("copying strided ranges one by one, after ", status.message());
  strided_batches_ = false;
  return SubmitEachStrided(ranges);
}

absl::Status CopyStream::SubmitEachStrided(absl::Span<const DmaRange> ranges) {
  for (const DmaRange& range : ranges) {
    const CUDA_MEMCPY2D rows = TwoDimensionalCopyOf(range, to_engine_);
    KVLOFT_RETURN_IF_ERROR(
        context_.Check(driver_.memcpy_2d_async(&rows, stream_), "cuMemcpy2DAsync"));
  }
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
