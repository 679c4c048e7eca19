#include "common/cuda_buffer.h"

#include <algorithm>

#include "absl/memory/memory.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft {

absl::StatusOr<std::unique_ptr<CudaBuffer>> CudaBuffer::Allocate(const CudaDriver& driver,
                                                                 const CudaDevice& device,
                                                                 uint64_t size_bytes) {
  auto buffer = absl::WrapUnique(new CudaBuffer(driver, device.device));
  KVLOFT_RETURN_IF_ERROR(driver.Check(driver.primary_ctx_retain(&buffer->context_, device.device),
                                      "creating a context"));
  KVLOFT_RETURN_IF_ERROR(buffer->MakeCurrent());
  KVLOFT_RETURN_IF_ERROR(driver.Check(driver.mem_alloc(&buffer->address_, size_bytes),
                                      absl::StrCat("allocating ", FormatSize(size_bytes))));
  CUipcMemHandle handle{};
  KVLOFT_RETURN_IF_ERROR(
      driver.Check(driver.ipc_get_mem_handle(&handle, buffer->address_), "cuIpcGetMemHandle"));
  std::ranges::copy(handle.reserved, buffer->handle_.begin());
  return buffer;
}

CudaBuffer::~CudaBuffer() {
  if (context_ == nullptr) return;
  if (address_ != 0 && MakeCurrent().ok()) driver_.mem_free(address_);
  driver_.primary_ctx_release(device_);
}

absl::Status CudaBuffer::Write(ConstBytes bytes) {
  KVLOFT_RETURN_IF_ERROR(MakeCurrent());
  return Finish(driver_.memcpy_htod_async(address_, bytes.data(), bytes.size(), nullptr),
                "copying to the GPU");
}

absl::Status CudaBuffer::Read(Bytes bytes) const {
  KVLOFT_RETURN_IF_ERROR(MakeCurrent());
  return Finish(driver_.memcpy_dtoh_async(bytes.data(), address_, bytes.size(), nullptr),
                "copying from the GPU");
}

absl::Status CudaBuffer::MakeCurrent() const {
  return driver_.Check(driver_.ctx_set_current(context_), "cuCtxSetCurrent");
}

absl::Status CudaBuffer::Finish(CUresult submitted, absl::string_view what) const {
  KVLOFT_RETURN_IF_ERROR(driver_.Check(submitted, what));
  return driver_.Check(driver_.stream_synchronize(nullptr), what);
}

}  // namespace kvloft
