// Copies between the host and a GPU: single, strided and batched.
#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

CUresult Submit(Copy copy, CUstream stream, Call call) {
  Entry entry;
  if (entry.error) return entry.error;
  if (const CUresult error = Locate(entry.context, copy)) return error;
  if (stream == nullptr) return Run(copy);
  return Enqueue(entry, stream, call, {std::move(copy)});
}

std::byte* HostAddress(const void* host) {
  return static_cast<std::byte*>(const_cast<void*>(host));
}

bool AttributesAreValid(const CUmemcpyAttributes* attributes, const size_t* firsts,
                        size_t attribute_count, size_t count) {
  if (attribute_count == 0 || attribute_count > count || firsts[0] != 0) return false;
  for (size_t i = 0; i < attribute_count; ++i) {
    const CUmemcpySrcAccessOrder order = attributes[i].srcAccessOrder;
    if (order < CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || order > CU_MEMCPY_SRC_ACCESS_ORDER_ANY ||
        attributes[i].flags > CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE || firsts[i] >= count ||
        (i > 0 && firsts[i] <= firsts[i - 1])) {
      return false;
    }
  }
  return true;
}

bool PitchesAreValid(const Copy& copy) {
  const auto [least, most] = std::minmax(copy.device_pitch_bytes, copy.host_pitch_bytes);
  return copy.rows > 0 && least >= copy.width_bytes && most <= kMaxPitchBytes;
}

// The stand-in takes only what is flat, between pointers.
CUresult Unpack(const CUDA_MEMCPY3D_BATCH_OP& entry, Copy& copy) {
  if (entry.src.type != CU_MEMCPY_OPERAND_TYPE_POINTER ||
      entry.dst.type != CU_MEMCPY_OPERAND_TYPE_POINTER || entry.extent.depth > 1) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const bool to_device = AllocationAt(entry.dst.op.ptr.ptr) != nullptr;
  const auto& device = (to_device ? entry.dst : entry.src).op.ptr;
  const auto& host = (to_device ? entry.src : entry.dst).op.ptr;
  const uint64_t width_bytes = entry.extent.width;
  copy = {.to_device = to_device,
          .device = device.ptr,
          .host = reinterpret_cast<std::byte*>(host.ptr),
          .width_bytes = width_bytes,
          .rows = entry.extent.height,
          .device_pitch_bytes = device.rowLength == 0 ? width_bytes : device.rowLength,
          .host_pitch_bytes = host.rowLength == 0 ? width_bytes : host.rowLength};
  const CUmemcpyAttributes attributes{.srcAccessOrder = entry.srcAccessOrder, .flags = entry.flags};
  const size_t first = 0;
  const bool valid = width_bytes > 0 && entry.extent.depth == 1 && PitchesAreValid(copy) &&
                     AttributesAreValid(&attributes, &first, 1, 1);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult Run(const Copy& copy) {
  if (copy.allocation->context == nullptr ||
      (copy.registration != nullptr && copy.registration->context == nullptr)) {
    ++counts().late_copies;
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  if (copy.untranslated) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (settings().dry && !copy.allocation->for_trials) return CUDA_SUCCESS;
  for (uint64_t row = 0; row < copy.rows; ++row) {
    std::byte* host = copy.host + row * copy.host_pitch_bytes;
    std::byte* device = copy.allocation->bytes + (copy.device - copy.allocation->address) +
                        row * copy.device_pitch_bytes;
    std::memcpy(copy.to_device ? device : host, copy.to_device ? host : device, copy.width_bytes);
    if (copy.miscopied && row + 1 == copy.rows) *(copy.to_device ? device : host) ^= std::byte{1};
  }
  return CUDA_SUCCESS;
}

CUresult MemcpyBatchV12(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                        CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                        size_t* failed_index, CUstream stream) {
  Entry entry;
  *failed_index = SIZE_MAX;
  if (entry.error) return entry.error;
  if (stream == nullptr || !AttributesAreValid(attributes, firsts, attribute_count, count)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::vector<Copy> copies(count);
  for (size_t i = 0; i < count; ++i) {
    Copy& copy = copies[i];
    copy.to_device = AllocationAt(to[i]) != nullptr;
    copy.device = copy.to_device ? to[i] : from[i];
    copy.host = reinterpret_cast<std::byte*>(copy.to_device ? from[i] : to[i]);
    copy.width_bytes = sizes[i];
    if (sizes[i] == 0 || Locate(entry.context, copy) != CUDA_SUCCESS) {
      *failed_index = i;
      return CUDA_ERROR_INVALID_VALUE;
    }
    copy.untranslated = copy.registration != nullptr && settings().host_addresses_differ;
  }
  return Enqueue(entry, stream, Call::kBatch, std::move(copies));
}

CUresult Memcpy3DBatchV12(size_t count, CUDA_MEMCPY3D_BATCH_OP* entries, size_t* failed_index,
                          unsigned long long flags, CUstream stream) {
  Entry entry;
  *failed_index = SIZE_MAX;
  if (entry.error) return entry.error;
  if (stream == nullptr || flags != 0 || count == 0) return CUDA_ERROR_INVALID_VALUE;
  std::vector<Copy> copies(count);
  for (size_t i = 0; i < count; ++i) {
    Copy& copy = copies[i];
    CUresult error = Unpack(entries[i], copy);
    if (!error) error = Locate(entry.context, copy);
    if (error) {
      *failed_index = i;
      return error;
    }
    copy.untranslated = copy.registration != nullptr && settings().host_addresses_differ;
  }
  return Enqueue(entry, stream, Call::kStridedBatch, std::move(copies));
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuMemcpyHtoDAsync(CUdeviceptr device, const void* host, size_t size_bytes,
                           CUstream stream) {
  return Submit({true, device, HostAddress(host), size_bytes}, stream, Call::kCopy);
}

CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr device, size_t size_bytes, CUstream stream) {
  return Submit({false, device, HostAddress(host), size_bytes}, stream, Call::kCopy);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rows, CUstream stream) {
  const bool to_device = rows->dstMemoryType == CU_MEMORYTYPE_DEVICE;
  if ((to_device ? rows->srcMemoryType : rows->dstMemoryType) != CU_MEMORYTYPE_HOST ||
      (!to_device && rows->srcMemoryType != CU_MEMORYTYPE_DEVICE) ||
      (rows->srcXInBytes | rows->srcY | rows->dstXInBytes | rows->dstY) != 0) {
    return CUDA_ERROR_NOT_SUPPORTED;  // By the stand-in.
  }
  Copy copy{.to_device = to_device,
            .device = to_device ? rows->dstDevice : rows->srcDevice,
            .host = HostAddress(to_device ? rows->srcHost : rows->dstHost),
            .width_bytes = rows->WidthInBytes,
            .rows = rows->Height,
            .device_pitch_bytes = to_device ? rows->dstPitch : rows->srcPitch,
            .host_pitch_bytes = to_device ? rows->srcPitch : rows->dstPitch};
  if (!PitchesAreValid(copy)) return CUDA_ERROR_INVALID_VALUE;
  return Submit(std::move(copy), stream, Call::kTwoD);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                            CUstream stream) {
  size_t failed_index = 0;
  return MemcpyBatchV12(to, from, sizes, count, attributes, firsts, attribute_count, &failed_index,
                        stream);
}

CUresult cuMemcpy3DBatchAsync(size_t count, CUDA_MEMCPY3D_BATCH_OP* entries,
                              unsigned long long flags, CUstream stream) {
  size_t failed_index = 0;
  return Memcpy3DBatchV12(count, entries, &failed_index, flags, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
