#include "common/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr int kOldestVersion = 12000;

absl::string_view Remedy(CUresult result) {
  if (IsSticky(result)) {
    return "CUDA cannot recover from this within a process: look for an Xid in the kernel log, "
           "and restart kvloft, which keeps its cache";
  }
  switch (result) {
    case CUDA_ERROR_NO_DEVICE:
      return "check CUDA_VISIBLE_DEVICES, and in a container NVIDIA_VISIBLE_DEVICES";
    case CUDA_ERROR_STUB_LIBRARY:
      return "this libcuda.so.1 is the Toolkit's stub; take its folder off LD_LIBRARY_PATH";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "use the libcuda.so.1 that belongs to the running kernel module";
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return "start NVIDIA's Fabric Manager, and then restart kvloft";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
      return "two processes must share the GPU; set its compute mode with nvidia-smi -c DEFAULT";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "leave more memory free; kvloft needs some hundred MB on each GPU that it serves";
    default:
      return "run `kvloft doctor --gpu` beside the daemon";
  }
}

// Asks for each function at the version of its typedef. Asking at the driver's own version could
// return a later function of the same name with other parameters.
class Resolver {
 public:
  explicit Resolver(PFN_cuGetProcAddress_v12000 get_address) : get_address_(get_address) {}

  template <typename Function>
  void Optional(Function& function, const char* name, int version) const {
    void* address = nullptr;
    if (get_address_(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) ==
        CUDA_SUCCESS) {
      function = reinterpret_cast<Function>(address);
    }
  }

  template <typename Function>
  void Required(Function& function, const char* name, int version) {
    Optional(function, name, version);
    if (function == nullptr) missing_.emplace_back(name);
  }

  absl::Status status() const {
    if (missing_.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "libcuda.so.1 lacks ", absl::StrJoin(missing_, ", "), "; reinstall the NVIDIA driver"));
  }

 private:
  const PFN_cuGetProcAddress_v12000 get_address_;
  std::vector<std::string> missing_;
};

absl::Status ResolveFunctions(Resolver find, CudaDriver& cuda) {
  find.Required(cuda.get_error_name, "cuGetErrorName", 6000);
  find.Required(cuda.get_error_string, "cuGetErrorString", 6000);
  find.Required(cuda.init, "cuInit", 2000);
  find.Required(cuda.device_get_count, "cuDeviceGetCount", 2000);
  find.Required(cuda.device_get, "cuDeviceGet", 2000);
  find.Required(cuda.device_get_name, "cuDeviceGetName", 2000);
  find.Required(cuda.device_get_uuid, "cuDeviceGetUuid", 11040);
  find.Required(cuda.device_get_attribute, "cuDeviceGetAttribute", 2000);
  find.Required(cuda.primary_ctx_set_flags, "cuDevicePrimaryCtxSetFlags", 11000);
  find.Required(cuda.primary_ctx_retain, "cuDevicePrimaryCtxRetain", 7000);
  find.Required(cuda.primary_ctx_release, "cuDevicePrimaryCtxRelease", 11000);
  find.Required(cuda.ctx_set_current, "cuCtxSetCurrent", 4000);
  find.Required(cuda.mem_alloc, "cuMemAlloc", 3020);
  find.Required(cuda.mem_free, "cuMemFree", 3020);
  find.Required(cuda.mem_get_info, "cuMemGetInfo", 3020);
  find.Required(cuda.mem_get_address_range, "cuMemGetAddressRange", 3020);
  find.Required(cuda.mem_host_register, "cuMemHostRegister", 6050);
  find.Required(cuda.mem_host_unregister, "cuMemHostUnregister", 4000);
  find.Required(cuda.ipc_get_mem_handle, "cuIpcGetMemHandle", 4010);
  find.Required(cuda.ipc_open_mem_handle, "cuIpcOpenMemHandle", 11000);
  find.Required(cuda.ipc_close_mem_handle, "cuIpcCloseMemHandle", 4010);
  find.Required(cuda.mem_import_from_shareable_handle, "cuMemImportFromShareableHandle", 10020);
  find.Required(cuda.mem_release, "cuMemRelease", 10020);
  find.Required(cuda.mem_address_reserve, "cuMemAddressReserve", 10020);
  find.Required(cuda.mem_address_free, "cuMemAddressFree", 10020);
  find.Required(cuda.mem_map, "cuMemMap", 10020);
  find.Required(cuda.mem_unmap, "cuMemUnmap", 10020);
  find.Required(cuda.mem_set_access, "cuMemSetAccess", 10020);
  find.Required(cuda.stream_create, "cuStreamCreate", 2000);
  find.Required(cuda.stream_synchronize, "cuStreamSynchronize", 2000);
  find.Required(cuda.stream_destroy, "cuStreamDestroy", 4000);
  find.Required(cuda.event_create, "cuEventCreate", 2000);
  find.Required(cuda.event_record, "cuEventRecord", 2000);
  find.Required(cuda.event_synchronize, "cuEventSynchronize", 2000);
  find.Required(cuda.event_elapsed_time, "cuEventElapsedTime", 2000);
  find.Required(cuda.event_destroy, "cuEventDestroy", 4000);
  find.Required(cuda.memcpy_htod_async, "cuMemcpyHtoDAsync", 3020);
  find.Required(cuda.memcpy_dtoh_async, "cuMemcpyDtoHAsync", 3020);
  find.Required(cuda.memcpy_2d_async, "cuMemcpy2DAsync", 3020);
  if (cuda.version >= 13000) {
    find.Optional(cuda.memcpy_batch_async_v13, "cuMemcpyBatchAsync", 13000);
    find.Optional(cuda.memcpy_3d_batch_async_v13, "cuMemcpy3DBatchAsync", 13000);
  } else if (cuda.version >= 12080) {
    find.Optional(cuda.memcpy_batch_async_v12, "cuMemcpyBatchAsync", 12080);
    find.Optional(cuda.memcpy_3d_batch_async_v12, "cuMemcpy3DBatchAsync", 12080);
  }
  return find.status();
}

absl::StatusOr<CudaDevice> Describe(const CudaDriver& cuda, int ordinal) {
  CudaDevice found;
  CUuuid uuid{};
  std::array<char, 256> name{};
  KVLOFT_RETURN_IF_ERROR(cuda.Check(cuda.device_get(&found.device, ordinal), "cuDeviceGet"));
  KVLOFT_RETURN_IF_ERROR(cuda.Check(cuda.device_get_uuid(&uuid, found.device), "cuDeviceGetUuid"));
  KVLOFT_RETURN_IF_ERROR(cuda.Check(
      cuda.device_get_name(name.data(), name.size() - 1, found.device), "cuDeviceGetName"));
  std::memcpy(found.uuid.bytes.data(), uuid.bytes, kIdBytes);
  found.name = name.data();
  if (int node = 0; cuda.device_get_attribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID,
                                              found.device) == CUDA_SUCCESS) {
    found.numa_node = node;
  }
  return found;
}

absl::StatusOr<CudaDriver> Open() {
  // Never closed: the driver's own threads run its code until the process ends.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("no NVIDIA driver (", dlerror(),
                     "); install one, or start the container with the NVIDIA runtime"));
  }
  const auto get_version =
      reinterpret_cast<PFN_cuDriverGetVersion_v2020>(dlsym(library, "cuDriverGetVersion"));
  const auto get_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  CudaDriver cuda;
  KVLOFT_RETURN_IF_ERROR(
      cuda.Check(get_version == nullptr ? CUDA_ERROR_NOT_FOUND : get_version(&cuda.version),
                 "cuDriverGetVersion"));
  if (cuda.version < kOldestVersion || get_address == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver is for CUDA ", FormatCudaVersion(cuda.version),
                     "; upgrade to one for CUDA ", FormatCudaVersion(kOldestVersion), " or later"));
  }
  KVLOFT_RETURN_IF_ERROR(ResolveFunctions(Resolver(get_address), cuda));
  KVLOFT_RETURN_IF_ERROR(cuda.Check(cuda.init(0), "cuInit"));
  int count = 0;
  KVLOFT_RETURN_IF_ERROR(cuda.Check(cuda.device_get_count(&count), "cuDeviceGetCount"));
  if (count == 0) return cuda.Check(CUDA_ERROR_NO_DEVICE, "cuDeviceGetCount");
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    KVLOFT_ASSIGN_OR_RETURN(cuda.devices.emplace_back(), Describe(cuda, ordinal));
  }
  return cuda;
}

}  // namespace

std::string FormatGpuUuid(const GpuUuid& uuid) {
  const std::string hex = uuid.Hex();
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

std::string FormatCudaVersion(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

bool IsSticky(CUresult result) {
  switch (result) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
      return true;
    default:
      return false;
  }
}

absl::StatusOr<const CudaDriver*> CudaDriver::Load() {
  static const auto* const driver = new absl::StatusOr<CudaDriver>(Open());
  if (!driver->ok()) return driver->status();
  return &**driver;
}

absl::Status CudaDriver::Check(CUresult result, absl::string_view what) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  const char* description = nullptr;
  const bool known = get_error_name != nullptr && get_error_name(result, &name) == CUDA_SUCCESS &&
                     get_error_string(result, &description) == CUDA_SUCCESS;
  const std::string error = known ? absl::StrCat(name, " (", description, ")")
                                  : absl::StrCat("CUDA error ", static_cast<int>(result));
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(what, ": ", error, "; ", Remedy(result))};
}

}  // namespace kvloft
