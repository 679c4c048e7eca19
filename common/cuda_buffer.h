// GPU memory that this process owns, as an engine does, for checking the GPU path. One thread at a
// time may call it, and each call leaves the GPU's primary context current on that thread.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "common/cuda_driver.h"
#include "common/mapping.h"

namespace kvloft {

class CudaBuffer {
 public:
  using Handle = std::array<char, CU_IPC_HANDLE_SIZE>;

  static absl::StatusOr<std::unique_ptr<CudaBuffer>> Allocate(const CudaDriver& driver,
                                                              const CudaDevice& device,
                                                              uint64_t size_bytes);
  CudaBuffer(const CudaBuffer&) = delete;
  CudaBuffer& operator=(const CudaBuffer&) = delete;
  ~CudaBuffer();

  CUdeviceptr address() const { return address_; }
  // What another process opens the whole buffer with.
  const Handle& handle() const { return handle_; }

  // Each is one copy from the start of the buffer, which has ended when it returns.
  absl::Status Write(ConstBytes bytes);
  absl::Status Read(Bytes bytes) const;

 private:
  CudaBuffer(const CudaDriver& driver, CUdevice device) : driver_(driver), device_(device) {}
  absl::Status MakeCurrent() const;
  absl::Status Finish(CUresult submitted, absl::string_view what) const;

  const CudaDriver& driver_;
  const CUdevice device_;
  CUcontext context_ = nullptr;
  CUdeviceptr address_ = 0;
  Handle handle_{};
};

}  // namespace kvloft
