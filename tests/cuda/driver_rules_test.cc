// What the stand-in takes the driver to refuse. On a GPU, these tests check that belief.
#include <cstring>
#include <future>

#include "common/size.h"
#include "tests/cuda/support/child.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

class DriverRules : public CudaTest {
 protected:
  static constexpr uint64_t kSizeBytes = 4 * kMiB;

  void SetUp() override {
    ASSERT_EQ(cuda_.stream_create(&stream_, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
  }
  void TearDown() override {
    EXPECT_EQ(cuda_.stream_synchronize(stream_), CUDA_SUCCESS);
    cuda_.stream_destroy(stream_);
  }

  CUresult Upload(uint64_t device_offset, uint64_t host_offset, uint64_t size_bytes) const {
    return cuda_.memcpy_htod_async(gpu_->address() + device_offset, host_.data() + host_offset,
                                   size_bytes, stream_);
  }
  CUresult Open(CUdeviceptr& address, const char* raw) const {
    CUipcMemHandle handle;
    std::memcpy(handle.reserved, raw, sizeof handle.reserved);
    return cuda_.ipc_open_mem_handle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  }

  const Mapping host_ = Must(Mapping::Anonymous(kSizeBytes));
  const std::unique_ptr<CudaBuffer> gpu_ = Allocate(kSizeBytes);
  CUstream stream_ = nullptr;
};

TEST_F(DriverRules, AThreadWithoutAContextIsRefused) {
  CUdeviceptr address = 0;
  EXPECT_EQ(std::async(std::launch::async, cuda_.mem_alloc, &address, kMiB).get(),
            CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(DriverRules, ACopyMayNotLeaveItsAllocation) {
  EXPECT_EQ(Upload(kSizeBytes - 16, 0, 16), CUDA_SUCCESS);
  EXPECT_EQ(Upload(kSizeBytes - 16, 0, 17), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DriverRules, RegistrationsMayNotOverlapAndACopyMayNotSpanTwo) {
  ASSERT_EQ(cuda_.mem_host_register(host_.data(), kMiB, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.mem_host_register(host_.data() + kMiB / 2, kMiB, 0),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  ASSERT_EQ(cuda_.mem_host_register(host_.data() + kMiB, kMiB, 0), CUDA_SUCCESS);
  EXPECT_EQ(Upload(0, 0, kMiB), CUDA_SUCCESS);
  EXPECT_EQ(Upload(0, kMiB / 2, kMiB), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Upload(0, kMiB + kMiB / 2, kMiB), CUDA_ERROR_INVALID_VALUE);
  ASSERT_EQ(cuda_.stream_synchronize(stream_), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.mem_host_unregister(host_.data()), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.mem_host_unregister(host_.data() + kMiB), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.mem_host_unregister(host_.data()), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

TEST_F(DriverRules, RowsMayNotOverlapOrLeaveTheirAllocation) {
  CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_HOST,
                     .srcHost = host_.data(),
                     .srcPitch = 1024,
                     .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                     .dstDevice = gpu_->address(),
                     .dstPitch = kMiB,
                     .WidthInBytes = 1024,
                     .Height = 4};
  EXPECT_EQ(cuda_.memcpy_2d_async(&rows, stream_), CUDA_SUCCESS);
  rows.Height = 5;
  EXPECT_EQ(cuda_.memcpy_2d_async(&rows, stream_), CUDA_ERROR_INVALID_VALUE);
  rows.dstPitch = 512;
  EXPECT_EQ(cuda_.memcpy_2d_async(&rows, stream_), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DriverRules, ABatchNeedsAStreamAndAnAccessOrder) {
  if (cuda_.memcpy_batch_async_v13 == nullptr) GTEST_SKIP() << "the driver is older than CUDA 13";
  CUdeviceptr to = gpu_->address();
  auto from = reinterpret_cast<CUdeviceptr>(host_.data());
  size_t size_bytes = 64;
  size_t first = 0;
  const auto submit = [&](CUmemcpySrcAccessOrder order, CUstream stream) {
    CUmemcpyAttributes attributes{.srcAccessOrder = order};
    return cuda_.memcpy_batch_async_v13(&to, &from, &size_bytes, 1, &attributes, &first, 1, stream);
  };
  EXPECT_EQ(submit(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream_), CUDA_SUCCESS);
  EXPECT_EQ(submit(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(submit(CU_MEMCPY_SRC_ACCESS_ORDER_INVALID, stream_), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(DriverRules, ABatchTakesRowsWhoseLastEndsWithItsMemory) {
  if (cuda_.memcpy_3d_batch_async_v13 == nullptr)
    GTEST_SKIP() << "the driver is older than CUDA 13";
  ASSERT_EQ(cuda_.mem_host_register(host_.data(), kSizeBytes, 0), CUDA_SUCCESS);
  const auto rows_at = [](CUdeviceptr begin) {
    return CUmemcpy3DOperand{.type = CU_MEMCPY_OPERAND_TYPE_POINTER,
                             .op = {.ptr = {.ptr = begin + kMiB - kKiB, .rowLength = kMiB}}};
  };
  CUDA_MEMCPY3D_BATCH_OP rows{.src = rows_at(reinterpret_cast<CUdeviceptr>(host_.data())),
                              .dst = rows_at(gpu_->address()),
                              .extent = {kKiB, 4, 1},
                              .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  EXPECT_EQ(cuda_.memcpy_3d_batch_async_v13(1, &rows, 0, stream_), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.stream_synchronize(stream_), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.mem_host_unregister(host_.data()), CUDA_SUCCESS);
}

TEST_F(DriverRules, AnExporterCannotOpenItsOwnHandle) {
  CUdeviceptr address = 0;
  EXPECT_NE(Open(address, gpu_->handle().data()), CUDA_SUCCESS);
}

TEST_F(DriverRules, AHandleOpensTheWholeAllocationAndIsCounted) {
  const EngineProcess engine(kSizeBytes);
  CUdeviceptr address = 0;
  CUdeviceptr again = 0;
  ASSERT_EQ(Open(address, engine.handle().data()), CUDA_SUCCESS);
  ASSERT_EQ(Open(again, engine.handle().data()), CUDA_SUCCESS);
  EXPECT_EQ(again, address);
  EXPECT_EQ(cuda_.ipc_close_mem_handle(address), CUDA_SUCCESS);

  CUdeviceptr base = 0;
  size_t size_bytes = 0;
  EXPECT_EQ(cuda_.mem_get_address_range(&base, &size_bytes, address + kMiB), CUDA_SUCCESS);
  EXPECT_EQ(base, address);
  EXPECT_EQ(size_bytes, kSizeBytes);
  std::string held(kSizeBytes, '\0');
  EXPECT_EQ(cuda_.memcpy_dtoh_async(held.data(), address, kSizeBytes, stream_), CUDA_SUCCESS);
  EXPECT_EQ(cuda_.stream_synchronize(stream_), CUDA_SUCCESS);
  EXPECT_TRUE(held == Pattern(kEngineSeed, kSizeBytes));

  EXPECT_EQ(cuda_.ipc_close_mem_handle(address), CUDA_SUCCESS);
  EXPECT_NE(cuda_.ipc_close_mem_handle(address), CUDA_SUCCESS);
}

}  // namespace
}  // namespace kvloft
