// NVIDIA's driver API, loaded at run time so that one binary runs with or without a GPU. Any thread
// may call it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/id.h"

namespace kvloft {

// Unlike an ordinal, it names the same GPU in every process and container.
using GpuUuid = Id<struct GpuUuidTag>;

// As nvidia-smi prints it.
std::string FormatGpuUuid(const GpuUuid& uuid);

// Such as "12.8" for 12080.
std::string FormatCudaVersion(int version);

// Whether `result` means that its context will fail every call until the process ends.
bool IsSticky(CUresult result);

struct CudaDevice {
  CUdevice device = 0;
  GpuUuid uuid;
  std::string name;
  int numa_node = -1;  // The host's nearest. Drivers before CUDA 12.2 do not say.
};

struct CudaDriver {
  // Loads and initialises libcuda.so.1 on the first call, which may take seconds, and gives the
  // same answer ever after. Creates no context.
  static absl::StatusOr<const CudaDriver*> Load();

  // "<what>: CUDA_ERROR_NAME (its description); <a remedy>", or OK.
  absl::Status Check(CUresult result, absl::string_view what) const;

  int version = 0;
  std::vector<CudaDevice> devices;  // Those that this process can see.

  PFN_cuGetErrorName_v6000 get_error_name = nullptr;
  PFN_cuGetErrorString_v6000 get_error_string = nullptr;
  PFN_cuInit_v2000 init = nullptr;
  PFN_cuDeviceGetCount_v2000 device_get_count = nullptr;
  PFN_cuDeviceGet_v2000 device_get = nullptr;
  PFN_cuDeviceGetName_v2000 device_get_name = nullptr;
  PFN_cuDeviceGetUuid_v11040 device_get_uuid = nullptr;
  PFN_cuDeviceGetAttribute_v2000 device_get_attribute = nullptr;
  PFN_cuDevicePrimaryCtxSetFlags_v11000 primary_ctx_set_flags = nullptr;
  PFN_cuDevicePrimaryCtxRetain_v7000 primary_ctx_retain = nullptr;
  PFN_cuDevicePrimaryCtxRelease_v11000 primary_ctx_release = nullptr;
  PFN_cuCtxSetCurrent_v4000 ctx_set_current = nullptr;
  PFN_cuMemAlloc_v3020 mem_alloc = nullptr;
  PFN_cuMemFree_v3020 mem_free = nullptr;
  PFN_cuMemGetInfo_v3020 mem_get_info = nullptr;
  PFN_cuMemGetAddressRange_v3020 mem_get_address_range = nullptr;
  PFN_cuMemHostRegister_v6050 mem_host_register = nullptr;
  PFN_cuMemHostUnregister_v4000 mem_host_unregister = nullptr;
  PFN_cuIpcGetMemHandle_v4010 ipc_get_mem_handle = nullptr;
  PFN_cuIpcOpenMemHandle_v11000 ipc_open_mem_handle = nullptr;
  PFN_cuIpcCloseMemHandle_v4010 ipc_close_mem_handle = nullptr;
  PFN_cuMemImportFromShareableHandle_v10020 mem_import_from_shareable_handle = nullptr;
  PFN_cuMemRelease_v10020 mem_release = nullptr;
  PFN_cuMemAddressReserve_v10020 mem_address_reserve = nullptr;
  PFN_cuMemAddressFree_v10020 mem_address_free = nullptr;
  PFN_cuMemMap_v10020 mem_map = nullptr;
  PFN_cuMemUnmap_v10020 mem_unmap = nullptr;
  PFN_cuMemSetAccess_v10020 mem_set_access = nullptr;
  PFN_cuStreamCreate_v2000 stream_create = nullptr;
  PFN_cuStreamSynchronize_v2000 stream_synchronize = nullptr;
  PFN_cuStreamDestroy_v4000 stream_destroy = nullptr;
  PFN_cuEventCreate_v2000 event_create = nullptr;
  PFN_cuEventRecord_v2000 event_record = nullptr;
  PFN_cuEventSynchronize_v2000 event_synchronize = nullptr;
  PFN_cuEventElapsedTime_v2000 event_elapsed_time = nullptr;
  PFN_cuEventDestroy_v4000 event_destroy = nullptr;
  PFN_cuMemcpyHtoDAsync_v3020 memcpy_htod_async = nullptr;
  PFN_cuMemcpyDtoHAsync_v3020 memcpy_dtoh_async = nullptr;
  PFN_cuMemcpy2DAsync_v3020 memcpy_2d_async = nullptr;
  // Those of at most one version are set, and none before CUDA 12.8.
  PFN_cuMemcpyBatchAsync_v12080 memcpy_batch_async_v12 = nullptr;
  PFN_cuMemcpyBatchAsync_v13000 memcpy_batch_async_v13 = nullptr;
  PFN_cuMemcpy3DBatchAsync_v12080 memcpy_3d_batch_async_v12 = nullptr;
  PFN_cuMemcpy3DBatchAsync_v13000 memcpy_3d_batch_async_v13 = nullptr;
};

}  // namespace kvloft
