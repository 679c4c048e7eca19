// Start-up, devices and contexts.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

thread_local std::vector<CUcontext> context_stack;

std::vector<int> VisibleGpus() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream text(list == nullptr ? "0,1,2" : list);
  std::vector<int> gpus;
  for (int gpu = 0; text >> gpu && gpu >= 0 && gpu < kGpus; text.ignore()) gpus.push_back(gpu);
  return gpus;
}

// Runs `call` on the primary context of `device`, under the lock.
template <typename Function>
CUresult WithDevice(CUdevice device, Function call) {
  Driver& driver = TheDriver();
  const std::lock_guard lock(driver.mutex);
  if (!driver.initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (device < 0 || device >= std::ssize(driver.gpus)) return CUDA_ERROR_INVALID_DEVICE;
  return call(driver.contexts[driver.gpus[device]]);
}

}  // namespace

Driver::Driver() {
  if (const char* text = std::getenv("CUDA_STAND_IN_VERSION")) version = std::stoi(text);
  for (int gpu = 0; gpu < kGpus; ++gpu) contexts[gpu].gpu = gpu;
  const char* path = std::getenv(kControlsVariable);
  controls_path = path != nullptr
                      ? path
                      : "/proc/self/fd/" + std::to_string(memfd_create("controls", MFD_CLOEXEC));
  const UniqueFd file(open(controls_path.c_str(), O_RDWR | O_CLOEXEC));
  void* mapped = mmap(nullptr, sizeof(Controls), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED || ftruncate(file.get(), sizeof(Controls)) != 0) {
    std::perror(controls_path.c_str());
    std::abort();
  }
  controls = static_cast<Controls*>(mapped);
}

Driver& TheDriver() {
  static auto* const driver = new Driver;  // Streams may still run when the process exits.
  return *driver;
}

Entry::Entry() : context(context_stack.empty() ? nullptr : context_stack.back()) {
  if (!driver.initialised) {
    error = CUDA_ERROR_NOT_INITIALIZED;
  } else if (context == nullptr) {
    error = CUDA_ERROR_INVALID_CONTEXT;
  } else {
    error = context->retains == 0 ? CUDA_ERROR_CONTEXT_IS_DESTROYED : context->sticky;
  }
}

CUresult Injected(Call call) {
  Failure& failure = settings().failures[static_cast<size_t>(call)];
  if (failure.times <= 0 || failure.skip-- > 0) return CUDA_SUCCESS;
  --failure.times;
  return static_cast<CUresult>(failure.error.load());
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = TheDriver().version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  Driver& driver = TheDriver();
  const std::lock_guard lock(driver.mutex);
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (!driver.initialised) driver.gpus = VisibleGpus();
  driver.initialised = !driver.gpus.empty();
  return driver.initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  return WithDevice(0, [&](CUctx_st&) {
    *count = static_cast<int>(TheDriver().gpus.size());
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return WithDevice(ordinal, [](CUctx_st&) { return CUDA_SUCCESS; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return WithDevice(device, [&](CUctx_st&) {
    std::snprintf(name, size, "%s", kGpuName);
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return WithDevice(device, [&](CUctx_st& context) {
    *uuid = {};
    std::memcpy(uuid->bytes, "stand-in", 8);
    uuid->bytes[15] = static_cast<char>(context.gpu);
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return WithDevice(device, [&](CUctx_st& context) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH) {
      *value = kMaxPitchBytes;
    } else if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) {
      *value = settings().host_addresses_differ ? 0 : 1;
    } else if (attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID && TheDriver().version >= 12020) {
      *value = kNumaNodes[context.gpu];
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return WithDevice(device, [&](CUctx_st& context) {
    context.flags = flags;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* retained, CUdevice device) {
  return WithDevice(device, [&](CUctx_st& context) {
    if (const CUresult error = Injected(Call::kRetain)) return error;
    if (context.retains++ == 0) ++counts().contexts[context.gpu];
    *retained = &context;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return WithDevice(device, [](CUctx_st& context) {
    if (context.retains == 0) return CUDA_ERROR_INVALID_CONTEXT;
    if (--context.retains > 0) return CUDA_SUCCESS;
    ReleaseMemoryOf(&context);
    context = {.gpu = context.gpu};
    --counts().contexts[context.gpu];
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context != nullptr) context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context != nullptr) *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  const Entry entry;
  if (entry.error) return entry.error;
  *device = 0;
  while (entry.driver.gpus[*device] != entry.context->gpu) ++*device;
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
