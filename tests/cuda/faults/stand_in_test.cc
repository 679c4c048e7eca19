// The strictness of the stand-in that a real driver cannot be asked to show.
#include <dlfcn.h>

#include <cstring>

#include "common/size.h"
#include "tests/cuda/support/child.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

template <typename Function>
Function Exported(const char* name) {
  return reinterpret_cast<Function>(dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}

class StandIn : public StandInTest {
 protected:
  void SetUp() override {
    ASSERT_EQ(cuda_.stream_create(&stream_, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
    ASSERT_EQ(cuda_.mem_host_register(host_.data(), kMiB, 0), CUDA_SUCCESS);
  }
  void TearDown() override { cuda_.stream_destroy(stream_); }

  CUresult Upload(CUdeviceptr to) const {
    return cuda_.memcpy_htod_async(to, host_.data(), 1, stream_);
  }
  std::byte FirstByteOnGpu() const {
    std::byte byte{0xff};
    EXPECT_OK(gpu_->Read({&byte, 1}));
    return byte;
  }
  CUresult Open(CUdeviceptr& address, const EngineProcess& engine) const {
    CUipcMemHandle handle;
    std::memcpy(handle.reserved, engine.handle().data(), sizeof handle.reserved);
    return cuda_.ipc_open_mem_handle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  }

  const Mapping host_ = Must(Mapping::Anonymous(kMiB));
  const std::unique_ptr<CudaBuffer> gpu_ = Allocate(kMiB);
  CUstream stream_ = nullptr;
};

TEST_F(StandIn, TheHostCannotReadGpuMemory) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const UniqueFd read_end(ends[0]);
  const UniqueFd write_end(ends[1]);
  EXPECT_EQ(write(write_end.get(), reinterpret_cast<void*>(gpu_->address()), 1), -1);
  EXPECT_EQ(errno, EFAULT);
}

TEST_F(StandIn, ACopyReadsItsSourceAfterTheCallAndBeforeItsEventFires) {
  const auto query = Exported<PFN_cuEventQuery_v2000>("cuEventQuery");
  CUevent event = nullptr;
  ASSERT_EQ(cuda_.event_create(&event, CU_EVENT_DEFAULT), CUDA_SUCCESS);
  Pause pause;
  ASSERT_EQ(Upload(gpu_->address()), CUDA_SUCCESS);
  ASSERT_EQ(cuda_.event_record(event, stream_), CUDA_SUCCESS);
  host_.data()[0] = std::byte{7};
  EXPECT_EQ(query(event), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(FirstByteOnGpu(), std::byte{0});
  pause.End();
  EXPECT_EQ(cuda_.event_synchronize(event), CUDA_SUCCESS);
  EXPECT_EQ(FirstByteOnGpu(), std::byte{7});
  EXPECT_EQ(counts().spins, 2);
  cuda_.event_destroy(event);
}

TEST_F(StandIn, UnpinningUnderACopyEndsTheContext) {
  Pause pause;
  ASSERT_EQ(Upload(gpu_->address()), CUDA_SUCCESS);
  ASSERT_EQ(cuda_.mem_host_unregister(host_.data()), CUDA_SUCCESS);
  pause.End();
  EXPECT_EQ(cuda_.stream_synchronize(stream_), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(Upload(gpu_->address()), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(counts().late_copies, 1);
}

TEST_F(StandIn, ClosingAHandleUnderACopyEndsTheContext) {
  const EngineProcess engine(kMiB);
  CUdeviceptr address = 0;
  ASSERT_EQ(Open(address, engine), CUDA_SUCCESS);
  Pause pause;
  ASSERT_EQ(Upload(address), CUDA_SUCCESS);
  ASSERT_EQ(cuda_.ipc_close_mem_handle(address), CUDA_SUCCESS);
  pause.End();
  EXPECT_EQ(cuda_.stream_synchronize(stream_), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(StandIn, AMappingKeepsADeadExportersMemory) {
  EngineProcess engine(8 * kMiB);
  CUdeviceptr address = 0;
  ASSERT_EQ(Open(address, engine), CUDA_SUCCESS);
  engine.Kill();
  size_t free = 0;
  size_t total = 0;
  cuda_.mem_get_info(&free, &total);
  EXPECT_EQ(total - free, 9 * kMiB);
  ASSERT_EQ(cuda_.ipc_close_mem_handle(address), CUDA_SUCCESS);
  cuda_.mem_get_info(&free, &total);
  EXPECT_EQ(total - free, kMiB);
  EXPECT_EQ(Open(address, engine), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(StandIn, StreamsMemoryHandlesAndPlainRegistrationsBelongToOneContext) {
  const EngineProcess engine(kMiB, 0);
  {
    const auto other = Allocate(kMiB, 1);
    CUstream stream = nullptr;
    ASSERT_EQ(cuda_.stream_create(&stream, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
    CUdeviceptr address = 0;
    EXPECT_EQ(Open(address, engine), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    EXPECT_EQ(Upload(other->address()), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuda_.memcpy_htod_async(gpu_->address(), host_.data(), 1, stream),
              CUDA_ERROR_INVALID_VALUE);
    EXPECT_EQ(cuda_.memcpy_htod_async(other->address(), host_.data(), 1, stream), CUDA_SUCCESS);
    EXPECT_EQ(counts().pageable_copies, 1);
    cuda_.stream_destroy(stream);
  }
  EXPECT_EQ(Upload(gpu_->address()), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_EQ(FirstByteOnGpu(), std::byte{0});
}

TEST_F(StandIn, AFunctionIsFoundOnlyAtVersionsThatHaveIt) {
  const auto find = Exported<PFN_cuGetProcAddress_v12000>("cuGetProcAddress_v2");
  void* address = nullptr;
  EXPECT_EQ(find("cuMemcpyBatchAsync", &address, 13010, 0, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(find("cuMemcpyBatchAsync", &address, 12060, 0, nullptr), CUDA_SUCCESS);
  EXPECT_EQ(address, nullptr);
  EXPECT_EQ(find("cuMemcpyBatchAsync", &address, 12090, 0, nullptr), CUDA_SUCCESS);
  EXPECT_THAT(address,
              testing::AllOf(testing::NotNull(),
                             testing::Ne(reinterpret_cast<void*>(cuda_.memcpy_batch_async_v13))));
}

}  // namespace
}  // namespace kvloft
