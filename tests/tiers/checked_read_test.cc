#include "server/tiers/disk/checked_read.h"

#include <algorithm>
#include <array>
#include <optional>

#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

class CheckedReadTest : public testing::Test {
 protected:
  using Order = std::array<size_t, 4>;

  // Each part gets its bytes just before it arrives.
  absl::StatusOr<ReadResult> ReadIn(const Order& order,
                                    std::optional<size_t> failing = std::nullopt) {
    const Mapping memory = Must(Mapping::Anonymous(4 * kPageBytes));
    std::vector<Bytes> parts;
    while (parts.size() < 4) {
      parts.push_back(memory.bytes().subspan(parts.size() * kPageBytes, kPageBytes));
    }
    Pin pin = arena_.Allocate(chunk_);
    pin.Seal(checksum_);
    std::optional<absl::StatusOr<ReadResult>> result;
    const auto read = std::make_shared<CheckedRead>(checkers_, std::move(pin), parts,
                                                    [&](absl::StatusOr<ReadResult> label) {
                                                      EXPECT_EQ(arena_.Usage().pinned_bytes, 0);
                                                      result = std::move(label);
                                                    });
    for (const size_t part : order) {
      EXPECT_FALSE(result);
      std::ranges::copy(absl::MakeSpan(bytes_).subspan(part * kPageBytes, kPageBytes),
                        parts[part].begin());
      read->Arrived(part, part == failing ? absl::InternalError("no") : absl::OkStatus());
      if (pauses_) checkers_.WaitUntilIdle();
    }
    checkers_.WaitUntilIdle();
    return result.value_or(absl::UnknownError("it never ended"));
  }

  const ChunkInfo chunk_ = TestChunk(1, 3 * kPageBytes + 5);
  std::vector<std::byte> bytes_ = BytesFor(chunk_);
  const uint64_t checksum_ = Checksum(chunk_, {absl::MakeSpan(bytes_)});
  bool pauses_ = true;  // Without, parts arrive while others are being checked.
  Arena arena_{4, {}, [](uint32_t /*slot*/) {}};
  ThreadPool checkers_{"test", 2};
};

TEST_F(CheckedReadTest, VerifiesPartsThatArriveInAnyOrder) {
  Order order = {0, 1, 2, 3};
  for (int round = 0; round < 50; ++round, pauses_ = false) {
    do {
      EXPECT_EQ(Must(ReadIn(order)).verified_bytes, chunk_.size_bytes);
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST_F(CheckedReadTest, AWrongBitInTheLastByteIsNotVerified) {
  bytes_.back() ^= std::byte{1};
  const ReadResult label = Must(ReadIn({3, 0, 1, 2}));
  EXPECT_EQ(label.verified_bytes, 0);
  EXPECT_EQ(label.checksum, checksum_);
}

TEST_F(CheckedReadTest, AFailureWaitsForTheOtherParts) {
  for (const size_t failing : {0, 2}) {
    EXPECT_TRUE(absl::IsInternal(ReadIn({2, 0, 3, 1}, failing).status()));
  }
}

}  // namespace
}  // namespace kvloft
