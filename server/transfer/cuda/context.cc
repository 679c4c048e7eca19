#include "server/transfer/cuda/context.h"

#include "absl/memory/memory.h"
#include "common/log.h"
#include "common/status.h"

namespace kvloft {

absl::StatusOr<std::unique_ptr<CudaContext>> CudaContext::Create(const CudaDriver& driver,
                                                                 const CudaDevice& device) {
  // By default a thread that waits for the GPU spins, on a core that the engine could use.
  KVLOFT_RETURN_IF_ERROR(
      driver.Check(driver.primary_ctx_set_flags(device.device, CU_CTX_SCHED_BLOCKING_SYNC),
                   "cuDevicePrimaryCtxSetFlags"));
  CUcontext context = nullptr;
  KVLOFT_RETURN_IF_ERROR(
      driver.Check(driver.primary_ctx_retain(&context, device.device),
                   absl::StrCat("creating a context on ", FormatGpuUuid(device.uuid))));
  return absl::WrapUnique(new CudaContext(driver, device, context));
}

CudaContext::~CudaContext() {
  driver_.ctx_set_current(nullptr);
  driver_.primary_ctx_release(device_.device);
}

int CudaContext::Attribute(CUdevice_attribute attribute) const {
  int value = 0;
  const CUresult result = driver_.device_get_attribute(&value, attribute, device_.device);
  return result == CUDA_SUCCESS ? value : 0;
}

absl::Status CudaContext::MakeCurrent() {
  return Check(driver_.ctx_set_current(context_), "cuCtxSetCurrent");
}

absl::Status CudaContext::Check(CUresult result, absl::string_view what) {
  absl::Status status = driver_.Check(result, what);
  if (IsSticky(result)) Fail(status);
  return status;
}

void CudaContext::Fail(const absl::Status& cause) {
  const absl::Status failure = absl::FailedPreconditionError(absl::StrCat(
      FormatGpuUuid(device_.uuid), " is out of service until kvloft restarts: ", cause.message()));
  {
    MutexLock lock(mutex_);
    if (!health_.ok()) return;
    health_ = failure;
  }
  LogError(failure.message());
}

absl::Status CudaContext::health() const {
  MutexLock lock(mutex_);
  return health_;
}

}  // namespace kvloft
