#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "server/tiers/peer/peer_type.h"
#include "server/tiers/registry/open_tier.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

TEST(PeerSettings, TlsKeysThatCannotWorkAreRefusedWithoutReadingAFile) {
  const auto validate = [](const std::vector<std::string>& keys) {
    TierConfig config{.values = {{"address", {"127.0.0.1:7464"}}}};
    for (const std::string& key : keys) config.values[key] = {"absent"};
    return PeerType().validate(config);
  };
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(validate({"tls-ca", "tls-cert"}), kInvalid, "tls-key is missing"));
  EXPECT_TRUE(Fails(validate({"tls-ca", "tls-key"}), kInvalid, "tls-cert is missing"));
  EXPECT_TRUE(Fails(validate({"tls-cert", "tls-key"}), kInvalid, "tls-ca is missing"));
  EXPECT_TRUE(Fails(validate({"tls-server-name"}), kInvalid, "tls-ca is missing"));
  EXPECT_OK(validate({"tls-ca", "tls-cert", "tls-key", "tls-server-name"}));
  EXPECT_OK(validate({"token-file"}));
}

// Holds nothing, and counts the questions that it gets.
class AskedTier final : public Tier {
 public:
  static inline std::atomic<int> questions = 0;
  static inline std::promise<void> may_open;

  void Ask(const std::vector<ChunkInfo>&, absl::AnyInvocable<void()> done) override {
    ++questions;
    done();
  }
  bool Contains(const ChunkId&) const override { return false; }
  std::unique_ptr<TierPin> TryPin(const ChunkId&) override { return nullptr; }
  void Touch(absl::Span<const ChunkId>, const Access&) override {}
  void Read(const ChunkId&, absl::Span<const Bytes>, ReadDone) override {}
  void Write(const ChunkInfo&, std::shared_ptr<WriteSource> /*source*/, WriteDone) override {}
  void Discard(const ChunkId&) override {}
  void Observe(const Observer&) override {}
  ListCursor List(uint64_t, std::vector<ChunkId>&) const override { return std::nullopt; }
  void SetRules(std::shared_ptr<const RetentionRules>) override {}
  void EraseDead(EraseDone) override {}
  std::vector<PlaceReport> Places() const override { return {}; }
  void Probe(ProbeDone) override {}
  TierState State() const override { return {.traits = kPeerTierTraits}; }
};

// As when its token file lies on a mount that hangs.
TEST(PeerOpening, PeersAreAskedOnceAnOpeningThatHungHasEnded) {
  AskedTier::questions = 0;
  AskedTier::may_open = {};
  TierType type = PeerType();
  type.open = [](const TierConfig&) -> absl::StatusOr<std::unique_ptr<Tier>> {
    AskedTier::may_open.get_future().wait();
    return std::make_unique<AskedTier>();
  };
  const std::unique_ptr<Tier> tier = Must(OpenTier({.type = &type}));
  EXPECT_FALSE(tier->State().healthy);
  EXPECT_EQ(tier->State().traits.source, HitSource::kPeer);
  int answers = 0;
  tier->Ask({}, [&] { ++answers; });

  AskedTier::may_open.set_value();
  ASSERT_TRUE(Eventually([&] { return tier->State().healthy; }));
  tier->Ask({}, [&] { ++answers; });
  EXPECT_EQ(answers, 2);
  EXPECT_EQ(AskedTier::questions, 1);
}

TEST(PeerOpening, AnOpeningThatHungAndThenFailedGivesItsCause) {
  AskedTier::may_open = {};
  TierType type = PeerType();
  type.open = [](const TierConfig&) -> absl::StatusOr<std::unique_ptr<Tier>> {
    AskedTier::may_open.get_future().wait();
    return absl::NotFoundError("no token file");
  };
  const std::unique_ptr<Tier> tier = Must(OpenTier({.type = &type}));
  EXPECT_EQ(tier->State().last_error, "its storage has hung since start-up");
  AskedTier::may_open.set_value();
  EXPECT_TRUE(Eventually([&] { return tier->State().last_error == "no token file"; }));
}

}  // namespace
}  // namespace kvloft
