#include "server/transfer/cuda/copy_calls.h"

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace kvloft {
namespace {

// Drivers are reported to crash on a batch of tens of thousands of copies.
constexpr size_t kMaxBatchCopies = 1024;
// Ask for the copy engines, because a copy kernel would be time-sliced against the engine's
// kernels.
constexpr unsigned kOnCopyEngines = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;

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

absl::Status SubmitBatches(CudaContext& context, CUstream stream, bool to_engine,
                           PlainCopies& copies) {
  const CudaDriver& driver = context.driver();
  for (size_t first = 0; first < copies.size(); first += kMaxBatchCopies) {
    const size_t count = std::min(kMaxBatchCopies, copies.size() - first);
    CUdeviceptr* to = &(to_engine ? copies.devices : copies.hosts)[first];
    CUdeviceptr* from = &(to_engine ? copies.hosts : copies.devices)[first];
    size_t* sizes = &copies.sizes[first];
    CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                  .flags = kOnCopyEngines};
    size_t first_index = 0;
    size_t failed_index = 0;
    const CUresult result =
        driver.memcpy_batch_async_v13 != nullptr
            ? driver.memcpy_batch_async_v13(to, from, sizes, count, &attributes, &first_index, 1,
                                            stream)
            : driver.memcpy_batch_async_v12(to, from, sizes, count, &attributes, &first_index, 1,
                                            &failed_index, stream);
    KVLOFT_RETURN_IF_ERROR(context.Check(result, "cuMemcpyBatchAsync"));
  }
  return absl::OkStatus();
}

absl::Status SubmitStridedBatches(CudaContext& context, CUstream stream, bool to_engine,
                                  absl::Span<const DmaRange> ranges) {
  const CudaDriver& driver = context.driver();
  std::vector<CUDA_MEMCPY3D_BATCH_OP> copies;
  copies.reserve(std::min(ranges.size(), kMaxBatchCopies));
  for (; !ranges.empty(); ranges.remove_prefix(copies.size())) {
    copies.clear();
    for (const DmaRange& range : ranges.subspan(0, kMaxBatchCopies)) {
      copies.push_back(BatchEntryOf(range, to_engine));
    }
    size_t failed_index = 0;
    const CUresult result =
        driver.memcpy_3d_batch_async_v13 != nullptr
            ? driver.memcpy_3d_batch_async_v13(copies.size(), copies.data(), 0, stream)
            : driver.memcpy_3d_batch_async_v12(copies.size(), copies.data(), &failed_index, 0,
                                               stream);
    KVLOFT_RETURN_IF_ERROR(context.Check(result, "cuMemcpy3DBatchAsync"));
  }
  return absl::OkStatus();
}

absl::Status SubmitEachTwoD(CudaContext& context, CUstream stream, bool to_engine,
                            absl::Span<const DmaRange> ranges) {
  for (const DmaRange& range : ranges) {
    const CUDA_MEMCPY2D rows = TwoDimensionalCopyOf(range, to_engine);
    KVLOFT_RETURN_IF_ERROR(
        context.Check(context.driver().memcpy_2d_async(&rows, stream), "cuMemcpy2DAsync"));
  }
  return absl::OkStatus();
}

absl::Status SubmitEachSingle(CudaContext& context, CUstream stream, bool to_engine,
                              const PlainCopies& copies) {
  const CudaDriver& driver = context.driver();
  for (size_t i = 0; i < copies.size(); ++i) {
    void* host = reinterpret_cast<void*>(copies.hosts[i]);
    const CUresult result =
        to_engine ? driver.memcpy_htod_async(copies.devices[i], host, copies.sizes[i], stream)
                  : driver.memcpy_dtoh_async(host, copies.devices[i], copies.sizes[i], stream);
    KVLOFT_RETURN_IF_ERROR(
        context.Check(result, to_engine ? "cuMemcpyHtoDAsync" : "cuMemcpyDtoHAsync"));
  }
  return absl::OkStatus();
}

}  // namespace

CopyChoices DefaultChoicesFor(const CudaContext& context) {
  const CudaDriver& driver = context.driver();
  const bool has_calls =
      (driver.memcpy_batch_async_v12 != nullptr && driver.memcpy_3d_batch_async_v12 != nullptr) ||
      (driver.memcpy_batch_async_v13 != nullptr && driver.memcpy_3d_batch_async_v13 != nullptr);
  // A batch passes host addresses to the GPU unchanged, whereas the other calls translate them.
  const bool same_addresses =
      context.Attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0;
  const uint64_t max_pitch_bytes = context.Attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH);
  return {.batches = has_calls && same_addresses, .max_pitch_bytes = max_pitch_bytes};
}

absl::Status SubmitCopies(CudaContext& context, CUstream stream, Direction direction,
                          CopyPlan& plan, CopyWay way) {
  const bool to_engine = direction == Direction::kToEngine;
  switch (way) {
    case CopyWay::kBatch:
      return SubmitBatches(context, stream, to_engine, plan.batched);
    case CopyWay::kStridedBatch:
      return SubmitStridedBatches(context, stream, to_engine, plan.strided);
    case CopyWay::kTwoD:
      return SubmitEachTwoD(context, stream, to_engine, plan.two_d);
    case CopyWay::kSingle:
      break;
  }
  return SubmitEachSingle(context, stream, to_engine, plan.single);
}

}  // namespace kvloft
