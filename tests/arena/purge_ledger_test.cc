#include "server/arena/purge_ledger.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <set>
#include <vector>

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
  ledger.Add(scope, 1);
  std::string ended;
  for (const NameTag tenant : {kAlice, kBob}) {
    for (const NameTag name : {kLlama, kQwen}) {
      ended += ledger.Judge(StoredUnder({}, tenant, name)) == Verdict::kPurged ? 'x' : '-';
      EXPECT_EQ(ledger.Judge(StoredUnder(ledger, tenant, name)), Verdict::kLive);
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
  here.Add({}, 1);
  const Origin between = StoredUnder(here, kAlice, kLlama);
  there.Add({}, 2);
  EXPECT_EQ(there.Judge(between), Verdict::kAhead);
  EXPECT_TRUE(here.Merge(there));
  EXPECT_FALSE(here.Merge(there));
  EXPECT_EQ(here.Judge(between), Verdict::kPurged);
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
      daemon.ledger.Add(purges.back(), at);
    } else if (const Daemon other = daemons[random() % daemons.size()]; step % 4 != 3) {
      daemon.ledger.Merge(Must(PurgeLedger::Parse(other.ledger.Serialize())));
      daemon.known.insert(other.known.begin(), other.known.end());
    }
    const Origin stored = StoredUnder(daemon.ledger, pick({kAlice, kBob}), pick({kLlama, kQwen}));
    chunks.emplace_back(stored, daemon.Covering(stored.tenant, stored.name, purges));
    for (const auto& [origin, then] : chunks) {
      const std::set<int> now = daemon.Covering(origin.tenant, origin.name, purges);
      const Verdict verdict = daemon.ledger.Judge(origin);
      ASSERT_EQ(verdict == Verdict::kLive, now == then) << step;
      ASSERT_FALSE(verdict == Verdict::kPurged && std::ranges::includes(then, now)) << step;
      ASSERT_FALSE(verdict == Verdict::kAhead && std::ranges::includes(now, then)) << step;
    }
  }
}

TEST(PurgeLedger, ATenantThatPurgesEndlessNamesCostsTheOthersNothing) {
  PurgeLedger ledger;
  const Origin bobs = StoredUnder(ledger, kBob, kLlama);
  size_t largest_bytes = 0;
  for (NameTag name = 1; name < PurgeLedger::kEntriesPerTenant + 100; ++name) {
    const Origin own = StoredUnder(ledger, kAlice, name);
    ledger.Add({kAlice, name}, 1);
    ASSERT_EQ(ledger.Judge(own), Verdict::kPurged);
    if (name == PurgeLedger::kEntriesPerTenant + 1) largest_bytes = ledger.Serialize().size();
  }
  EXPECT_EQ(ledger.Serialize().size(), largest_bytes);
  EXPECT_EQ(ledger.Judge(bobs), Verdict::kLive);
}

void Reseal(std::string& stored) {
  const uint64_t check = XXH3_64bits(stored.data(), stored.size() - sizeof check);
  std::memcpy(&stored[stored.size() - sizeof check], &check, sizeof check);
}

// Adds a whole era's purges of one name, each by another run.
PurgeLedger Filled(const PurgeLedger& ledger) {
  const uint64_t era = ledger.GenerationOf(kAlice, kLlama).era;
  std::string stored = ledger.Serialize();
  for (uint64_t run = 100; run < 100 + PurgeLedger::kEntriesPerEra; ++run) {
    const std::array<uint64_t, 4> entry = {0, kQwen, run, era | uint64_t{1} << 32};
    stored.insert(stored.size() - 8, reinterpret_cast<const char*>(entry.data()), sizeof entry);
  }
  Reseal(stored);
  return Must(PurgeLedger::Parse(stored));
}

TEST(PurgeLedger, AFullOneStaysBoundedByPurgingEverything) {
  PurgeLedger ledger;
  for (int era = 0; era < 6; ++era) {
    ledger = Filled(ledger);
    PurgeLedger elsewhere = ledger;
    const Origin before = StoredUnder(ledger, kBob, kLlama);
    ledger.Add({.tenant = kAlice}, 1);
    EXPECT_EQ(ledger.Judge(before), Verdict::kPurged);
    EXPECT_LT(ledger.Serialize().size(), 33 * PurgeLedger::kEntriesPerEra);
    const Origin after = StoredUnder(ledger, kBob, kQwen);
    elsewhere.Add({.name = kQwen}, 100);  // Still in the former era.
    ledger.Merge(elsewhere);
    EXPECT_EQ(ledger.Judge(after), Verdict::kPurged);
  }
}

// The file was written by format version 1 and must be read by every later one.
TEST(PurgeLedger, TheGoldenFileIsReadAndAnyDamageToItIsNoticed) {
  std::ifstream file(KVLOFT_SOURCE_DIR "/tests/arena/golden/v1/kvloft.purges", std::ios::binary);
  const std::string stored(std::istreambuf_iterator<char>(file), {});
  PurgeLedger expected;
  expected.Add({.tenant = TagOf("alice")}, 1);
  expected.Add({.tenant = TagOf("alice")}, 1);
  expected.Add({.name = TagOf("llama")}, 2);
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
