// The daemon's context on one GPU, and whether it still works. Any thread may call it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/cuda_driver.h"
#include "common/mutex.h"

namespace kvloft {

class CudaContext {
 public:
  // Takes some hundred MB of the GPU's memory.
  static absl::StatusOr<std::unique_ptr<CudaContext>> Create(const CudaDriver& driver,
                                                             const CudaDevice& device);
  ~CudaContext();

  const CudaDriver& driver() const { return driver_; }
  const CudaDevice& device() const { return device_; }
  // 0 if the driver does not say.
  int Attribute(CUdevice_attribute attribute) const;

  // Binds the context to the calling thread, even if it has failed.
  absl::Status MakeCurrent();
  // As CudaDriver::Check. A sticky error also fails the context.
  absl::Status Check(CUresult result, absl::string_view what);
  // Logs the first `cause`, which is what health() returns from then on.
  void Fail(const absl::Status& cause);
  absl::Status health() const;

 private:
  CudaContext(const CudaDriver& driver, const CudaDevice& device, CUcontext context)
      : driver_(driver), device_(device), context_(context) {}

  const CudaDriver& driver_;
  const CudaDevice& device_;
  CUcontext context_;
  mutable Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
