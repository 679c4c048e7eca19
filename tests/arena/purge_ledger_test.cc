#include "server/core/purge_ledger.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <set>
#include <vector>

#include "tests/support/purges.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

constexpr NameTag kAlice = 1;
constexpr NameTag kBob = 3;
constexpr NameTag kLlama = 5;
constexpr NameTag kQwen = 7;

Origin StoredUnder(const PurgeLedger& ledger, NameTag tenant, NameTag name) {
  return {tenant, name, ledger.GenerationOf(tenant, name)};
}

// Alice's two names and then Bob's, with an x for each that the purge ends.
std::string EndedBy(PurgeScope scope) {
  PurgeLedger ledger;
  AddPurge(ledger, scope, 1);
  std::string ended;
  for (const NameTag tenant : {kAlice, kBob}) {
    for (const NameTag name : {kLlama, kQwen}) {
      ended += ledger.Judge(StoredUnder({}, tenant, name)) == Liveness::kPurged ? 'x' : '-';
      EXPECT_EQ(ledger.Judge(StoredUnder(ledger, tenant, name)), Liveness::kLive);
    }
  }
  return ended;
}

TEST(PurgeLedger, APurgeEndsItsScopeAndNothingElse) {
  EXPECT_EQ(EndedBy({}), "xxxx");
  EXPECT_EQ(EndedBy({.tenant = kAlice}), "xx--");
  EXPECT_EQ(EndedBy({.name = kQwen}), "-x-x");
  EXPECT_EQ(EndedBy({kBob, kLlama}), "--x-");
}

TEST(PurgeLedger, PurgesOnTwoDaemonsThatKnowNothingOfEachOtherBothHold) {
  PurgeLedger here;
  PurgeLedger there;
  AddPurge(here, {}, 1);
  const Origin between = StoredUnder(here, kAlice, kLlama);
  AddPurge(there, {}, 2);
  EXPECT_EQ(there.Judge(between), Liveness::kAhead);
  EXPECT_TRUE(here.Merge(there));
  EXPECT_FALSE(here.Merge(there));
  EXPECT_EQ(here.Judge(between), Liveness::kPurged);
}

TEST(PurgeLedger, AChunkIsLiveExactlyIfItsWriterKnewTheSamePurgesOfIt) {
  struct Daemon {
    std::set<int> Covering(NameTag tenant, NameTag name, const std::vector<PurgeScope>& all) const {
      std::set<int> covering;
      for (const int purge : known) {
        if ((all[purge].tenant == 0 || all[purge].tenant == tenant) &&
            (all[purge].name == 0 || all[purge].name == name)) {
          covering.insert(purge);
        }
      }
      return covering;
    }
    PurgeLedger ledger;
    std::set<int> known;
  };
  std::mt19937 random(1);
  const auto pick = [&](std::vector<NameTag> tags) { return tags[random() % tags.size()]; };
  std::array<Daemon, 3> daemons;
  std::vector<PurgeScope> purges;
  std::vector<std::pair<Origin, std::set<int>>> chunks;
  for (int step = 0; step < 300; ++step) {
    const size_t at = random() % daemons.size();
    Daemon& daemon = daemons[at];
    if (step % 4 == 0) {
      daemon.known.insert(static_cast<int>(purges.size()));
      purges.push_back({pick({0, kAlice, kBob}), pick({0, kLlama, kQwen})});
      AddPurge(daemon.ledger, purges.back(), at);
    } else if (const Daemon other = daemons[random() % daemons.size()]; step % 4 != 3) {
      daemon.ledger.Merge(Must(PurgeLedger::Parse(other.ledger.Serialize())));
      daemon.known.insert(other.known.begin(), other.known.end());
    }
    const Origin stored = StoredUnder(daemon.ledger, pick({kAlice, kBob}), pick({kLlama, kQwen}));
    chunks.emplace_back(stored, daemon.Covering(stored.tenant, stored.name, purges));
    for (const auto& [origin, then] : chunks) {
      const std::set<int> now = daemon.Covering(origin.tenant, origin.name, purges);
      const Liveness verdict = daemon.ledger.Judge(origin);
      ASSERT_EQ(verdict == Liveness::kLive, now == then) << step;
      ASSERT_FALSE(verdict == Liveness::kPurged && std::ranges::includes(then, now)) << step;
      ASSERT_FALSE(verdict == Liveness::kAhead && std::ranges::includes(now, then)) << step;
    }
  }
}

// Purges of as many names, each by another run.
std::vector<PurgeRecord> PurgesOfNames(NameTag tenant, size_t count, uint64_t first_run = 100) {
  std::vector<PurgeRecord> purges;
  for (uint64_t run = first_run; run < first_run + count; ++run)
    purges.push_back({{tenant, run}, run});
  return purges;
}

TEST(PurgeLedger, ATenantAtItsLimitIsRefusedMoreNamesAndNobodyElseIs) {
  PurgeLedger ledger;
  const std::vector<PurgeRecord> purges = PurgesOfNames(kAlice, PurgeLedger::kEntriesPerTenant);
  ledger.Add(purges);
  EXPECT_TRUE(Fails(ledger.CheckRoomFor({{kAlice, kLlama}, 1}),
                    absl::StatusCode::kResourceExhausted, "purge the whole tenant"));
  EXPECT_OK(ledger.CheckRoomFor({purges[0].scope, purges[0].run, 2}));
  EXPECT_OK(ledger.CheckRoomFor({{.tenant = kAlice}, 1}));
  EXPECT_OK(ledger.CheckRoomFor({{kBob, kLlama}, 1}));
  EXPECT_EQ(ledger.Judge(StoredUnder({}, kAlice, kLlama)), Liveness::kLive);
}

void Reseal(std::string& stored) {
  const uint64_t check = XXH3_64bits(stored.data(), stored.size() - sizeof check);
  std::memcpy(&stored[stored.size() - sizeof check], &check, sizeof check);
}

TEST(PurgeLedger, AFullOneRefusesUntilAPurgeOfEverythingCompactsIt) {
  PurgeLedger ledger;
  for (uint64_t era = 0; era < 4; ++era) {
    const Origin untouched = StoredUnder(ledger, kBob, kLlama);
    ledger.Add(PurgesOfNames(0, PurgeLedger::kEntriesPerEra, (era + 1) << 20));
    EXPECT_EQ(ledger.Judge(untouched), Liveness::kLive);
    EXPECT_TRUE(Fails(ledger.CheckRoomFor({{.name = kQwen}, 1}),
                      absl::StatusCode::kResourceExhausted, "kvloft purge --all"));
    PurgeLedger elsewhere = ledger;
    ASSERT_OK(ledger.CheckRoomFor({}));
    AddPurge(ledger, {}, era);
    EXPECT_EQ(ledger.Judge(untouched), Liveness::kPurged);
    EXPECT_OK(ledger.CheckRoomFor({{.name = kQwen}, 1}));
    EXPECT_LT(ledger.Serialize().size(), 33 * PurgeLedger::kEntriesPerEra);
    const Origin after = StoredUnder(ledger, kBob, kQwen);
    AddPurge(elsewhere, {.name = kQwen}, era);  // Still in the former era.
    ledger.Merge(elsewhere);
    EXPECT_EQ(ledger.Judge(after), Liveness::kPurged);
  }
}

TEST(PurgeLedger, APurgeIsTheSameInLedgersOfDifferentEras) {
  PurgeLedger later;
  later.Add(PurgesOfNames(0, PurgeLedger::kEntriesPerEra));
  AddPurge(later, {}, 1);
  const PurgeLedger before = later;
  AddPurge(later, {.name = kQwen}, 2);
  PurgeLedger first;
  const Origin llama = StoredUnder(first, kBob, kLlama);
  first.Add(before.NewPurgesIn(later));
  EXPECT_EQ(first.Judge(llama), Liveness::kLive);
  EXPECT_EQ(first.Judge(StoredUnder({}, kBob, kQwen)), Liveness::kPurged);
  EXPECT_TRUE(later.Has(PurgeLedger().NewPurgesIn(first).at(0)));
}

// The file was written by format version 1 and must be read by every later one.
TEST(PurgeLedger, TheGoldenFileIsReadAndAnyDamageToItIsNoticed) {
  std::ifstream file(KVLOFT_SOURCE_DIR "/tests/arena/golden/v1/kvloft.purges", std::ios::binary);
  const std::string stored(std::istreambuf_iterator<char>(file), {});
  PurgeLedger expected;
  AddPurge(expected, {.tenant = TagOf("alice")}, 1);
  AddPurge(expected, {.tenant = TagOf("alice")}, 1);
  AddPurge(expected, {.name = TagOf("llama")}, 2);
  EXPECT_EQ(Must(PurgeLedger::Parse(stored)), expected);
  EXPECT_EQ(expected.Serialize(), stored);
  EXPECT_EQ(expected.GenerationOf(TagOf("alice"), TagOf("llama")), (Generation{0, 3, 0x336985ae}));
  for (size_t at = 0; at < stored.size(); ++at) {
    std::string flipped = stored;
    flipped[at] ^= 1;
    EXPECT_TRUE(absl::IsDataLoss(PurgeLedger::Parse(flipped).status())) << at;
    EXPECT_TRUE(absl::IsDataLoss(PurgeLedger::Parse(stored.substr(0, at)).status())) << at;
  }
  std::string newer = stored;
  newer[8] = 2;
  Reseal(newer);
  EXPECT_TRUE(Fails(PurgeLedger::Parse(newer), absl::StatusCode::kInvalidArgument, "version 2"));
}

}  // namespace
}  // namespace kvloft
