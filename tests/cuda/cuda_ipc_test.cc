#include <cstring>

#include "tests/cuda/support/copier.h"
#include "tests/cuda/support/pattern.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

constexpr uint64_t kSizeBytes = 4 * kMiB;
constexpr int64_t kSlabBytes = PinnedPool::kSlabBytes;

class CudaIpcTest : public CudaTest {
 protected:
  CudaIpcRegion Region(uint64_t offset_bytes, uint64_t size_bytes) const {
    return Copier::Region(engine_, cuda_.devices[0], offset_bytes, size_bytes);
  }
  testing::AssertionResult Refused(const std::vector<CudaIpcRegion>& regions,
                                   const std::string& text) {
    return Fails(copier_.Map(regions), absl::StatusCode::kInvalidArgument, text);
  }

  const EngineProcess engine_{kSizeBytes};
  const std::string held_ = Pattern(kEngineSeed, kSizeBytes);
  Copier copier_;
};

TEST_F(CudaIpcTest, RangesCountFromTheStartOfTheirRegion) {
  const auto memory = Must(copier_.Map({Region(512, kMiB), Region(3 * kMiB, kMiB)}));
  EXPECT_THAT(memory->region_sizes(), testing::ElementsAre(kMiB, kMiB));
  ASSERT_OK(Copier::Start(*memory, Direction::kFromEngine,
                          {{0, 7, copier_.pool(1), 100}, {1, kMiB - 33, copier_.pool(101), 33}})
                .get());
  EXPECT_EQ(copier_.Read(0, 135),
            '\0' + held_.substr(519, 100) + held_.substr(kSizeBytes - 33) + '\0');
}

TEST_F(CudaIpcTest, RangesMayCrossSlabsAndLieOutsideThePool) {
  const auto memory = Must(copier_.Map({Region(0, kSizeBytes)}));
  constexpr int64_t kEnd = Copier::kPoolBytes;
  constexpr uint64_t kRangeBytes = 200000;
  uint64_t seed = 10;
  for (const int64_t at : {int64_t{-500000}, int64_t{-1000}, kSlabBytes - 1000,
                           2 * kSlabBytes - 1000, kEnd - 1000, kEnd + 500000}) {
    const std::string bytes = Pattern(++seed, kRangeBytes);
    std::memcpy(copier_.pool(at), bytes.data(), kRangeBytes);
    const std::vector<CopyRange> ranges = {{0, 4096, copier_.pool(at), kRangeBytes}};
    ASSERT_OK(Copier::Start(*memory, Direction::kToEngine, ranges).get()) << at;
    ASSERT_OK(
        Copier::Start(*memory, Direction::kFromEngine, {{0, 0, copier_.pool(kMiB), kMiB}}).get());
    EXPECT_TRUE(copier_.Read(kMiB + 4096, kRangeBytes) == bytes) << at;
    std::memset(copier_.pool(at), 0, kRangeBytes);
    ASSERT_OK(Copier::Start(*memory, Direction::kFromEngine, ranges).get()) << at;
    EXPECT_TRUE(copier_.Read(at, kRangeBytes) == bytes) << at;
  }
}

TEST_F(CudaIpcTest, EvenlySpacedRangesMayCrossSlabs) {
  const auto memory = Must(copier_.Map({Region(0, kSizeBytes)}));
  constexpr int64_t kFirst = kSlabBytes - 50500;
  std::vector<CopyRange> ranges;
  std::string expected;
  for (uint64_t row = 0; row < 100; ++row) {
    ranges.push_back({0, row * 30000, copier_.pool(kFirst + row * 1000), 1000});
    expected += held_.substr(row * 30000, 1000);
  }
  ASSERT_OK(Copier::Start(*memory, Direction::kFromEngine, ranges).get());
  EXPECT_TRUE(copier_.Read(kFirst, expected.size()) == expected);
}

TEST_F(CudaIpcTest, ACopyOfNothingIsAnswered) {
  EXPECT_OK(Copier::Start(*Must(copier_.Map({Region(0, 1)})), Direction::kToEngine, {}).get());
}

TEST_F(CudaIpcTest, RegionsMustLieInsideTheirAllocation) {
  EXPECT_TRUE(Refused({Region(0, kSizeBytes + 1)}, "allocation of 4194304 bytes"));
  EXPECT_TRUE(Refused({Region(0, 1), Region(kSizeBytes, 1)}, "region 1: 1 bytes at offset"));
  EXPECT_TRUE(Refused({Region(UINT64_MAX, 2)}, "do not fit"));
  EXPECT_TRUE(Refused({Region(2, UINT64_MAX)}, "do not fit"));
  EXPECT_OK(copier_.Map({Region(kSizeBytes - 1, 1)}));
}

TEST_F(CudaIpcTest, MalformedRegionsAreRefusedWithTheirCause) {
  const CudaIpcRegion good = Region(0, kMiB);
  const std::string other_gpu(16, '\x11');
  EXPECT_TRUE(Refused({}, "1 to 4096"));
  EXPECT_TRUE(Refused(std::vector(4097, good), "not 4097"));
  EXPECT_TRUE(Refused({Region(0, 0)}, "empty"));
  EXPECT_TRUE(Refused({{"short", good.gpu_uuid, 0, 1}}, "handle has 5 bytes"));
  EXPECT_TRUE(Refused({{good.handle, "GPU-1", 0, 1}}, "gpu_uuid has 5 bytes"));
  EXPECT_TRUE(Refused({good, {good.handle, other_gpu, 0, 1}}, "another GPU"));
  EXPECT_TRUE(Refused({{std::string(64, '\0'), good.gpu_uuid, 0, 1}}, "CUDA_ERROR_"));
}

}  // namespace
}  // namespace kvloft
