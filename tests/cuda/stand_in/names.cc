// Functions and errors by name.
#include <cudaTypedefs.h>

#include <string_view>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

struct Function {
  std::string_view name;
  int version;
  void* address;
};

// The cast compiles only if cudaTypedefs.h gives that version that signature.
#define KVLOFT_FUNCTION(name, version) \
  Function { #name, version, reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>(name)) }

// Later versions of a name come first.
const std::array kFunctions = {
    KVLOFT_FUNCTION(cuGetErrorName, 6000),
    KVLOFT_FUNCTION(cuGetErrorString, 6000),
    KVLOFT_FUNCTION(cuInit, 2000),
    KVLOFT_FUNCTION(cuDeviceGetCount, 2000),
    KVLOFT_FUNCTION(cuDeviceGet, 2000),
    KVLOFT_FUNCTION(cuDeviceGetName, 2000),
    KVLOFT_FUNCTION(cuDeviceGetUuid, 11040),
    KVLOFT_FUNCTION(cuDeviceGetAttribute, 2000),
    KVLOFT_FUNCTION(cuDevicePrimaryCtxSetFlags, 11000),
    KVLOFT_FUNCTION(cuDevicePrimaryCtxRetain, 7000),
    KVLOFT_FUNCTION(cuDevicePrimaryCtxRelease, 11000),
    KVLOFT_FUNCTION(cuCtxSetCurrent, 4000),
    KVLOFT_FUNCTION(cuMemAlloc, 3020),
    KVLOFT_FUNCTION(cuMemFree, 3020),
    KVLOFT_FUNCTION(cuMemGetInfo, 3020),
    KVLOFT_FUNCTION(cuMemGetAddressRange, 3020),
    KVLOFT_FUNCTION(cuMemHostRegister, 6050),
    KVLOFT_FUNCTION(cuMemHostUnregister, 4000),
    KVLOFT_FUNCTION(cuIpcGetMemHandle, 4010),
    KVLOFT_FUNCTION(cuIpcOpenMemHandle, 11000),
    KVLOFT_FUNCTION(cuIpcCloseMemHandle, 4010),
    KVLOFT_FUNCTION(cuMemImportFromShareableHandle, 10020),
    KVLOFT_FUNCTION(cuMemRelease, 10020),
    KVLOFT_FUNCTION(cuMemAddressReserve, 10020),
    KVLOFT_FUNCTION(cuMemAddressFree, 10020),
    KVLOFT_FUNCTION(cuMemMap, 10020),
    KVLOFT_FUNCTION(cuMemUnmap, 10020),
    KVLOFT_FUNCTION(cuMemSetAccess, 10020),
    KVLOFT_FUNCTION(cuStreamCreate, 2000),
    KVLOFT_FUNCTION(cuStreamSynchronize, 2000),
    KVLOFT_FUNCTION(cuStreamDestroy, 4000),
    KVLOFT_FUNCTION(cuEventCreate, 2000),
    KVLOFT_FUNCTION(cuEventRecord, 2000),
    KVLOFT_FUNCTION(cuEventSynchronize, 2000),
    KVLOFT_FUNCTION(cuEventElapsedTime, 2000),
    KVLOFT_FUNCTION(cuEventDestroy, 4000),
    KVLOFT_FUNCTION(cuMemcpyHtoDAsync, 3020),
    KVLOFT_FUNCTION(cuMemcpyDtoHAsync, 3020),
    KVLOFT_FUNCTION(cuMemcpy2DAsync, 3020),
    KVLOFT_FUNCTION(cuMemcpyBatchAsync, 13000),
    Function{"cuMemcpyBatchAsync", 12080,
             reinterpret_cast<void*>(static_cast<PFN_cuMemcpyBatchAsync_v12080>(MemcpyBatchV12))},
    KVLOFT_FUNCTION(cuMemcpy3DBatchAsync, 13000),
    Function{
        "cuMemcpy3DBatchAsync", 12080,
        reinterpret_cast<void*>(static_cast<PFN_cuMemcpy3DBatchAsync_v12080>(Memcpy3DBatchV12))},
};

#define KVLOFT_ERROR(name) std::pair<CUresult, const char*>(name, #name)

constexpr std::array kErrors = {
    KVLOFT_ERROR(CUDA_SUCCESS),
    KVLOFT_ERROR(CUDA_ERROR_INVALID_VALUE),
    KVLOFT_ERROR(CUDA_ERROR_OUT_OF_MEMORY),
    KVLOFT_ERROR(CUDA_ERROR_NOT_INITIALIZED),
    KVLOFT_ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE),
    KVLOFT_ERROR(CUDA_ERROR_NO_DEVICE),
    KVLOFT_ERROR(CUDA_ERROR_INVALID_DEVICE),
    KVLOFT_ERROR(CUDA_ERROR_INVALID_CONTEXT),
    KVLOFT_ERROR(CUDA_ERROR_MAP_FAILED),
    KVLOFT_ERROR(CUDA_ERROR_ECC_UNCORRECTABLE),
    KVLOFT_ERROR(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
    KVLOFT_ERROR(CUDA_ERROR_OPERATING_SYSTEM),
    KVLOFT_ERROR(CUDA_ERROR_INVALID_HANDLE),
    KVLOFT_ERROR(CUDA_ERROR_NOT_FOUND),
    KVLOFT_ERROR(CUDA_ERROR_NOT_READY),
    KVLOFT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS),
    KVLOFT_ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED),
    KVLOFT_ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
    KVLOFT_ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
    KVLOFT_ERROR(CUDA_ERROR_NOT_SUPPORTED),
    KVLOFT_ERROR(CUDA_ERROR_UNKNOWN),
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* status) {
  if (version > TheDriver().version) return CUDA_ERROR_INVALID_VALUE;
  *address = nullptr;
  CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const Function& function : kFunctions) {
    if (function.name != name || *address != nullptr) continue;
    if (function.version <= version) *address = function.address;
    found = *address != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS
                                : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  if (status != nullptr) *status = found;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = nullptr;
  for (const auto& [known, known_name] : kErrors) {
    if (known == error) *name = known_name;
  }
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  const CUresult result = cuGetErrorName(error, text);
  if (result == CUDA_SUCCESS) *text = "from the stand-in";
  return result;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
