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
  // A context takes a few hundred MB of the GPU's memory.
  static absl::StatusOr<std::unique_ptr<CudaContext>> Create(const CudaDriver& driver,
                                                             const CudaDevice& device);
  ~CudaContext();

  const CudaDriver& driver() const { return driver_; }
  const CudaDevice& device() const { return device_; }
  // Returns 0 if the driver does not report the attribute.
  int Attribute(CUdevice_attribute attribute) const;

  // Binds the context to the calling thread, even if the context has failed.
  absl::Status MakeCurrent();
  // Works like CudaDriver::Check. A sticky error, from which CUDA cannot recover, also fails the
  // context.
  absl::Status Check(CUresult result, absl::string_view what);
  // Takes the GPU out of service. The first `cause` is logged, and health() returns it from then
  // on.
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
