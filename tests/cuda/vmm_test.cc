// Memory from cuMemCreate, through the C++ client and the real daemon.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/rank.h"
#include "tests/cuda/support/test_driver.h"
#include "tests/support/daemon_process.h"

namespace kvloft {
namespace {

constexpr uint64_t kAllocationBytes = 2 * kMiB;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

// For the functions that only an engine calls.
template <typename Function>
Function FromDriver(const char* name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

class VirtualMemory : public CudaTest {
 protected:
  // The descriptors alone keep the memory.
  client::CudaVmmRegion Create(int allocations) {
    const auto create = FromDriver<PFN_cuMemCreate_v10020>("cuMemCreate");
    const auto share =
        FromDriver<PFN_cuMemExportToShareableHandle_v10020>("cuMemExportToShareableHandle");
    const CUmemAllocationProp properties{
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, cuda_.devices[0].device}};
    client::CudaVmmRegion region{.gpu_uuid = cuda_.devices[0].uuid.bytes,
                                 .size_bytes = allocations * kAllocationBytes};
    for (int i = 0; i < allocations; ++i) {
      CUmemGenericAllocationHandle handle = 0;
      int fd = -1;
      EXPECT_EQ(create(&handle, kAllocationBytes, &properties, 0), CUDA_SUCCESS);
      EXPECT_EQ(share(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0), CUDA_SUCCESS);
      EXPECT_EQ(cuda_.mem_release(handle), CUDA_SUCCESS);
      descriptors_.emplace_back(fd);
      region.allocations.push_back({fd, kAllocationBytes});
    }
    return region;
  }

  // The memory has one block, which is the start of region `used`.
  absl::StatusOr<client::Memory> Register(const std::vector<client::Region>& regions,
                                          uint32_t used = 0) const {
    return cache_.Register(
        regions, {{.block_count = 1, .pieces = {{.region = used, .size_bytes = kChunkBytes}}}});
  }

  static client::CudaVmmRegion Within(client::CudaVmmRegion region, uint64_t offset_bytes,
                                      uint64_t size_bytes = kChunkBytes) {
    region.offset_bytes = offset_bytes;
    region.size_bytes = size_bytes;
    return region;
  }

  uint64_t FreeBytes() const {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    EXPECT_EQ(cuda_.mem_get_info(&free_bytes, &total_bytes), CUDA_SUCCESS);
    return free_bytes;
  }

  const std::unique_ptr<CudaBuffer> context_ = Allocate(kAllocationBytes);
  std::vector<UniqueFd> descriptors_;
  const DaemonProcess daemon_{{.memory = "16MiB"}};
  const client::Client client_ =
      Must(client::Client::Connect(daemon_.address(), {.timeout = absl::Seconds(60)}));
  const client::Cache cache_ = Must(client_.Open("model", kChunkBytes, 32));
};

TEST_F(VirtualMemory, RegionsSpanAndShareAllocationsOfSeveralPackets) {
  rlimit files{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &files), 0);
  files.rlim_cur = files.rlim_max;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
  const client::CudaVmmRegion all = Create(260);
  client::CudaVmmRegion last_two = Within(all, kAllocationBytes - 1000);
  last_two.allocations.erase(last_two.allocations.begin(), last_two.allocations.end() - 2);
  const std::string chunk = ChunksOf(1, 1);
  ASSERT_EQ(Must(cache_.Put(KeysOf(1, 1), {chunk})), 1);

  const client::Memory target = Must(Register({all, last_two}, 1));
  ASSERT_EQ(Must(Must(cache_.Lookup(KeysOf(1, 1))).Load(target, {{0}}).Wait()), 1);
  const client::Memory source = Must(Register({last_two}));
  ASSERT_EQ(Must(cache_.Store(KeysOf(2, 1), source, {{0}}).Wait()), 1);
  EXPECT_TRUE(Must(cache_.Get(KeysOf(2, 1))).at(0) == chunk);
}

TEST_F(VirtualMemory, TheMemoryIsFreeWhenUnregisterReturns) {
  const client::Memory memory = Must(Register({Create(32)}));
  descriptors_.clear();
  const uint64_t before_bytes = FreeBytes();
  ASSERT_OK(memory.Unregister());
  EXPECT_GE(FreeBytes(), before_bytes + 32 * kAllocationBytes);
}

TEST_F(VirtualMemory, WhatTheAllocationsDoNotHoldIsRefusedAndNothingIsKept) {
  const client::Memory keeps_the_context = Must(Register({Create(1)}));
  const uint64_t before_bytes = FreeBytes();
  const client::CudaVmmRegion region = Create(2);
  EXPECT_TRUE(
      Fails(Register({Within(region, 2 * kAllocationBytes - 1)}), kInvalid, "past the end"));
  client::CudaVmmRegion wrong = region;
  wrong.allocations[1].size_bytes *= 2;
  EXPECT_TRUE(Fails(Register({wrong}), kInvalid, "descriptor 1: its allocation must have"));
  wrong = region;
  wrong.allocations[1].fd = descriptors_.emplace_back(open("/dev/null", O_RDWR | O_CLOEXEC)).get();
  EXPECT_TRUE(Fails(Register({wrong}), kInvalid, "descriptor 1: it must come from"));
  descriptors_.clear();
  EXPECT_TRUE(Eventually([&] { return FreeBytes() >= before_bytes; }));
}

}  // namespace
}  // namespace kvloft
