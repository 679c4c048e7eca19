// The client's side of the fence page, with the test in the daemon's place.
#include "client/cpp/internal/fence.h"

#include <vector>

#include "tests/support/testing.h"

namespace kvloft::client::internal {
namespace {

class FenceTicketTest : public testing::Test {
 protected:
  FenceTicketTest() {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    life_ = UniqueFd(ends[1]);
    fence_ = std::make_shared<Fence>(Map(), UniqueFd(ends[0]));
  }

  Mapping Map() const { return Must(Mapping::OfFile(file_.get(), FencePage::kSizeBytes)); }
  FenceTicket Issue() const { return Must(FenceTicket::Issue(fence_)); }

  const UniqueFd file_ = Must(CreateSealedMemory("fence", FencePage::kSizeBytes));
  const FencePage daemon_{Map()};
  UniqueFd life_;
  std::shared_ptr<Fence> fence_;
};

TEST_F(FenceTicketTest, ARevokedTicketCannotBeClaimed) {
  const FenceTicket ticket = Issue();
  EXPECT_TRUE(daemon_.slot(ticket.slot()).Wanted(ticket.generation()));
  EXPECT_TRUE(ticket.Revoke());
  EXPECT_FALSE(daemon_.slot(ticket.slot()).Claim(ticket.generation()));
}

TEST_F(FenceTicketTest, AClaimHoldsUntilTheDaemonIsDead) {
  const FenceTicket ticket = Issue();
  ASSERT_TRUE(daemon_.slot(ticket.slot()).Claim(ticket.generation()));
  EXPECT_FALSE(ticket.Revoke());
  life_ = UniqueFd();
  EXPECT_TRUE(ticket.Revoke());
}

TEST_F(FenceTicketTest, ASlotDroppedUnderAClaimIsNotIssuedUntilThatEnds) {
  uint32_t slot = 0;
  uint64_t generation = 0;
  {
    const FenceTicket dropped = Issue();
    slot = dropped.slot();
    generation = dropped.generation();
    ASSERT_TRUE(daemon_.slot(slot).Claim(generation));
  }
  std::vector<FenceTicket> others;
  while (others.size() < FencePage::kSlots - 1) others.push_back(Issue());
  EXPECT_TRUE(Fails(FenceTicket::Issue(fence_), absl::StatusCode::kResourceExhausted, "1024"));
  daemon_.slot(slot).Unclaim();
  const FenceTicket next = Issue();
  EXPECT_EQ(next.slot(), slot);
  EXPECT_FALSE(daemon_.slot(slot).Claim(generation));
}

}  // namespace
}  // namespace kvloft::client::internal
