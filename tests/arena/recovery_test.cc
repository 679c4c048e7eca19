#include "server/arena/format/recovery.h"

#include "common/file_io.h"
#include "tests/support/chunks.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;

class RecoveryTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(Recover(files_, 16)); }

  // The chunk's number is its sequence too.
  void Place(int number, uint32_t position, absl::InlinedVector<Extent, 1> extents) {
    uint32_t pages = 0;
    for (const Extent& extent : extents) pages += extent.pages;
    Placement placement{.chunk = TestChunk(number, pages * kPageBytes, position),
                        .sequence = static_cast<uint64_t>(number),
                        .extents = std::move(extents)};
    std::vector<std::byte> bytes = BytesFor(placement.chunk);
    placement.checksum = Checksum(placement.chunk, {absl::MakeSpan(bytes)});
    ConstBytes rest = bytes;
    for (const Extent& extent : placement.extents) {
      ASSERT_OK(WriteAt(files_.data.get(), extent.first_page * kPageBytes,
                        rest.first(extent.pages * kPageBytes)));
      rest.remove_prefix(extent.pages * kPageBytes);
    }
    ASSERT_OK(WriteRecords(files_.table.get(), placement));
  }

  // The numbers of the chunks that come back, each checked byte for byte.
  std::vector<int> Reopen(uint64_t pages = 16) {
    const Recovered recovered = Must(Recover(files_, pages));
    damaged_ = recovered.damaged;
    std::vector<int> numbers;
    for (const Placement& placement : recovered.chunks) {
      std::vector<std::byte> bytes(placement.chunk.size_bytes);
      Bytes rest = absl::MakeSpan(bytes);
      for (const Extent& extent : placement.extents) {
        EXPECT_OK(ReadAt(files_.data.get(), extent.first_page * kPageBytes,
                         rest.first(extent.pages * kPageBytes)));
        rest.remove_prefix(extent.pages * kPageBytes);
      }
      EXPECT_TRUE(bytes == BytesFor(placement.chunk));
      EXPECT_EQ(Checksum(placement.chunk, {absl::MakeSpan(bytes)}), placement.checksum);
      numbers.push_back(static_cast<int>(placement.sequence));
    }
    return numbers;
  }

  TempFolder folder_;
  ArenaFiles files_ = Must(ArenaFiles::Open(folder_.path()));
  uint64_t damaged_ = 0;
};

TEST_F(RecoveryTest, RanksTailsBeforeHeads) {
  Place(1, 0, {{0, 1, 0}});
  Place(2, 1, {{9, 2, 5}, {1, 1, 1}});
  EXPECT_THAT(Reopen(), ElementsAre(2, 1));
  EXPECT_EQ(damaged_, 0U);
}

TEST_F(RecoveryTest, DropsAChunkThatACrashLeftHalfRecorded) {
  Place(1, 0, {{0, 1, 0}, {4, 1, 1}});
  ASSERT_OK(ClearRecord(files_.table.get(), 1));
  EXPECT_THAT(Reopen(), ElementsAre());
  EXPECT_EQ(damaged_, 0U);
}

TEST_F(RecoveryTest, BelievesTheLaterOfTwoRecordsForOnePage) {
  Place(1, 0, {{5, 1, 0}, {0, 2, 1}});
  Place(2, 0, {{1, 2, 2}});
  EXPECT_THAT(Reopen(), ElementsAre(2));
}

TEST_F(RecoveryTest, CountsAFlippedBitInAnyByteOfARecordOnce) {
  Place(1, 0, {{0, 1, 0}});
  for (size_t at = 0; at < sizeof(Record); ++at) {
    Place(2, 0, {{1, 1, 1}});
    std::byte byte{};
    ASSERT_OK(ReadAt(files_.table.get(), SlotOffset(1) + at, BytesOf(byte)));
    byte ^= std::byte{4};
    ASSERT_OK(WriteAt(files_.table.get(), SlotOffset(1) + at, BytesOf(byte)));
    ASSERT_THAT(Reopen(), ElementsAre(1)) << at;
    ASSERT_EQ(damaged_, 1U);
  }
  EXPECT_THAT(Reopen(), ElementsAre(1));
  EXPECT_EQ(damaged_, 0U);
}

TEST_F(RecoveryTest, SurvivesALostHeaderAndATruncatedDataFile) {
  Place(1, 0, {{0, 1, 0}});
  Place(2, 1, {{8, 2, 1}});
  ASSERT_OK(WriteAt(files_.table.get(), 0, BytesOf(TableHeader{})));
  ASSERT_OK(Resize(files_.data.get(), 9 * kPageBytes));
  EXPECT_THAT(Reopen(), ElementsAre(1));
  EXPECT_EQ(damaged_, 2U);
}

TEST_F(RecoveryTest, CountsATruncatedTableOnce) {
  Place(1, 0, {{0, 1, 0}});
  Place(2, 1, {{1, 1, 1}});
  ASSERT_OK(Resize(files_.table.get(), SlotOffset(2) - 1));
  for (const uint64_t damaged : {1, 0}) {
    EXPECT_THAT(Reopen(), ElementsAre(1));
    EXPECT_EQ(damaged_, damaged);
  }
}

TEST_F(RecoveryTest, ShrinkingMovesTheHeadsThatFitInFromTheEnd) {
  Place(1, 0, {{13, 3, 15}});
  Place(2, 1, {{4, 4, 14}});
  Place(3, 2, {{0, 3, 0}});
  EXPECT_THAT(Reopen(7), ElementsAre(2, 1));
  EXPECT_EQ(Must(FileSize(files_.data.get())), 7 * kPageBytes);
  EXPECT_LE(Must(FileSize(files_.table.get())), SlotOffset(7));
  EXPECT_THAT(Reopen(64), ElementsAre(2, 1));
}

TEST_F(RecoveryTest, RefusesANewerFormatAndLeavesItUntouched) {
  Place(1, 0, {{15, 1, 0}});
  ASSERT_OK(WriteAt(files_.table.get(), 0, BytesOf(TableHeader::ForVersion(kTableVersion + 1))));
  EXPECT_TRUE(Fails(Recover(files_, 4), absl::StatusCode::kInvalidArgument, "upgrade kvloft"));
  ASSERT_OK(WriteAt(files_.table.get(), 0, BytesOf(TableHeader::ForVersion(kTableVersion))));
  EXPECT_THAT(Reopen(), ElementsAre(1));
}

TEST_F(RecoveryTest, TheFolderIsRefusedUntilItsOwnerLetsGo) {
  EXPECT_TRUE(Fails(ArenaFiles::Open(folder_.path()), absl::StatusCode::kAlreadyExists, "in use"));
  files_ = {};
  EXPECT_OK(ArenaFiles::Open(folder_.path()));
}

}  // namespace
}  // namespace kvloft
