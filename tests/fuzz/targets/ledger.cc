// The stored list of purges, which also comes from other daemons.

#include <xxhash.h>

#include "server/core/purge_ledger.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

// An input lacks the check that ends the stored form, which no fuzzer could guess.
std::string WithCheck(absl::string_view body) {
  return std::string(body) + Packed(uint64_t{XXH3_64bits(body.data(), body.size())});
}

PurgeLedger Example() {
  PurgeLedger ledger;
  ledger.Add({{{}, 7}, {{1, 0}, 7}, {{0, 2}, 7}, {{1, 2}, 7, 2}});
  return ledger;
}

void CheckRoundTrip(const PurgeLedger& ledger) {
  const std::string stored = ledger.Serialize();
  Require(stored.size() <= PurgeLedger::kMaxStoredBytes, "the stored form has its bound");
  Require(Required(PurgeLedger::Parse(stored), "what is written can be read") == ledger,
          "what is written reads the same");
}

bool Run(absl::string_view input) {
  PurgeLedger::Parse(input).IgnoreError();
  const absl::StatusOr<PurgeLedger> parsed = PurgeLedger::Parse(WithCheck(input));
  if (!parsed.ok()) return false;
  CheckRoundTrip(*parsed);

  PurgeLedger merged = *parsed;
  PurgeLedger other_way = Example();
  merged.Merge(Example());
  other_way.Merge(*parsed);
  Require(merged == other_way, "the order of a merge does not matter");
  Require(!merged.Merge(*parsed), "a second merge brings nothing");

  const Origin origin{1, 2, merged.GenerationOf(1, 2)};
  Require(merged.Judge(origin) == Liveness::kLive, "a chunk that is stored now is live");
  for (const PurgeScope scope : {PurgeScope{}, {1, 0}, {0, 2}, {1, 2}}) {
    PurgeLedger purged = merged;
    const PurgeRecord purge{scope, 7, 3};
    if (purged.Has(purge)) continue;
    purged.Add({purge});
    Require(!merged.NewPurgesIn(purged).empty(), "a purge is news to a list that lacks it");
    Require(purged.Judge(origin) != Liveness::kLive, "a purge ends the chunks in its scope");
    CheckRoundTrip(purged);
    purged.Merge(merged);
    Require(purged.Judge(origin) != Liveness::kLive, "an older list does not undo a purge");
  }
  return true;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds = {PurgeLedger().Serialize(), Example().Serialize()};
  for (std::string& seed : seeds) seed.resize(seed.size() - sizeof(uint64_t));
  // One more purge once made this count wrap around to 0, and the list unreadable.
  seeds.push_back(seeds.back().substr(0, seeds.back().size() - sizeof(uint32_t)) +
                  Packed(UINT32_MAX));
  return seeds;
}

const bool registered = Register({"ledger", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
