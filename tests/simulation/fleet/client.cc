#include "tests/simulation/fleet/client.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/rank.h"
#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

constexpr size_t kChunkWords = Prompt::kChunkBytes / sizeof(uint64_t);

std::vector<Key> KeysIn(const Prompt& prompt) {
  std::vector<Key> keys(prompt.chunks);
  for (uint32_t i = 0; i < prompt.chunks; ++i) keys[i] = KeyOf(prompt.NameAt(i).key);
  return keys;
}

// On the stack, since the simulation's heap never uses a page twice.
struct Buffer {
  absl::Span<uint64_t> Chunk(uint32_t position) {
    return absl::MakeSpan(words).subspan(position * kChunkWords, kChunkWords);
  }
  Bytes First(uint32_t chunks) {
    return {reinterpret_cast<std::byte*>(words.data()), chunks * Prompt::kChunkBytes};
  }

  std::array<uint64_t, Prompt::kMostChunks * kChunkWords> words{};
};

}  // namespace

std::map<std::string, Places> TiersOf(const Node& node) {
  std::map<std::string, Places> tiers = {{"memory", Only(kPool)}};
  size_t disks = 0;
  for (const PlaceName drive : kDrivePlaces) {
    if (node.configured[drive]) {
      tiers[absl::StrCat("disk", node.one_disk_tier ? 0 : disks++)].set(drive);
    }
  }
  if (node.configured[kSharedTier]) tiers["shared"] = Only(kSharedTier);
  return tiers;
}

Client::Client(FleetWorld& world, const Node& node)
    : world_(world),
      fleet_(world.fleet),
      bans_(world.bans),
      promises_(world.promises),
      node_(node),
      cache_(node.daemon->cache()),
      tiers_(TiersOf(node)) {}

NamespaceId Client::Open(const Space& space) {
  if (const auto found = namespaces_.find(space); found != namespaces_.end()) return found->second;
  return namespaces_[space] = Must(cache_.OpenNamespace({.tenant = space.tenant_name(),
                                                         .name = space.model_name(),
                                                         .chunk_tokens = 16,
                                                         .groups = {{Prompt::kChunkBytes}}}));
}

Versions Client::Undead(const Prompt& prompt) const {
  return bans_.VersionsOf(prompt) & ~bans_.Purged(node_) & ~bans_.Expired(node_);
}

void Client::Act() {
  std::vector<Prompt>& prompts = fleet_.prompts;
  if (prompts.empty() || (prompts.size() < Fleet::kMostPrompts && dice.OneIn(2))) {
    prompts.push_back({.index = static_cast<uint32_t>(prompts.size()),
                       .space = {dice.OneIn(3), dice.OneIn(4)},
                       .chunks = dice.Pick<uint32_t>({1, 1, 2, Prompt::kMostChunks})});
    return Store(Prompt(prompts.back()));
  }
  const Prompt prompt = prompts[dice.Below(prompts.size())];
  if (dice.OneIn(3)) return Store(prompt);
  Load(prompt);
}

void Client::Store(const Prompt& prompt) {
  const NamespaceId id = Open(prompt.space);
  if (bans_.stores() == kMostStores) return;
  // Otherwise the store may skip a chunk for one that is about to end.
  const bool fresh = Undead(prompt).none();
  const bool undisturbed = !fleet_.disturbed;
  const Version version = bans_.BeginStore(node_, prompt);
  promises_.RecordStore(node_, prompt);
  Note(kStores);
  Trace("store ", version, ": prompt ", prompt.index, " of ", prompt.space.tenant_name(), " ",
        prompt.space.model_name(), ", ", prompt.chunks, " chunks");
  Buffer buffer;
  for (uint32_t i = 0; i < prompt.chunks; ++i) Fill(prompt.NameAt(i), version, buffer.Chunk(i));
  Answer answer;
  cache_.StoreInline(id, KeysIn(prompt), 0, buffer.First(prompt.chunks), answer.Callback(),
                     prompt.space.tenant_name());
  bans_.NoteStoreBegun(node_, version);
  const TransferResult result = Must(answer.Await());
  Trace("store ", version, " holds ", result.count, " ", result.reason);
  if (dice.OneIn(4)) return;
  cache_.Drain([] { return false; });
  if (fresh && !node_.small_pool) CheckDrained(prompt, version, undisturbed);
}

void Client::CheckDrained(const Prompt& prompt, Version version, bool undisturbed) {
  const std::vector<Places> holders = Locate(prompt);
  const Versions stored = Versions().set(version);
  // Another store of the prompt may have had some of its chunks in hand.
  const Versions recent = bans_.VersionsOf(prompt) >> world_.stores_before_calm;
  if (recent.count() > 1 || !promises_.Safe(node_, Only(kPool), stored)) return;
  const bool shares = undisturbed && !fleet_.disturbed && !fleet_.small_shared_tier;
  for (const auto& [name, places] : tiers_) {
    const Places reachable = places & node_.reachable();
    if (reachable.none() || (places[kSharedTier] && !shares)) continue;
    if (!promises_.Safe(node_, places, stored)) continue;
    if (std::ranges::count(holders, places) == 0) {
      Violation("a drained store has not reached ", name, ": store ", version);
    }
    promises_.Add(node_, reachable, prompt, stored);
  }
}

std::vector<Places> Client::Locate(const Prompt& prompt) {
  std::map<std::string, size_t> chunks;
  for (const ChunkEvent& event :
       Must(cache_.Locate(Open(prompt.space), KeysIn(prompt), prompt.space.tenant_name()))) {
    chunks[std::string(event.tier)] += event.keys.size();
  }
  std::vector<Places> holders;
  for (const auto& [name, count] : chunks) {
    if (count == prompt.chunks) holders.push_back(tiers_.at(name));
  }
  return holders;
}

uint32_t Client::Load(const Prompt& prompt) {
  const std::string tenant = prompt.space.tenant_name();
  const NamespaceId id = Open(prompt.space);
  const absl::Duration began = Uptime();
  const Versions expired = bans_.Expired(node_);
  std::optional<LookupResult> hit;
  cache_.Lookup({.namespace_id = id, .keys = KeysIn(prompt), .tenant = tenant},
                [&hit](absl::StatusOr<LookupResult> result) {
                  hit = Must(std::move(result));
                  WakeAll(&hit);
                });
  while (!hit) Wait(&hit);
  Note(kAskedChunks, prompt.chunks);
  Trace("lookup: prompt ", prompt.index, " hits ", hit->count, " of ", prompt.chunks);
  if (!hit->lease) return 0;
  Note(kSharedChunks, hit->sources.shared);
  Note(kLentChunks, hit->sources.peer);
  const Versions purged = bans_.Purged(node_);
  Buffer buffer;
  Answer answer;
  cache_.LoadInline(*hit->lease, 0, buffer.First(hit->count), absl::InfiniteDuration(),
                    answer.Callback(), tenant);
  const TransferResult result = Must(answer.Await());
  Trace("loaded ", result.count, " of prompt ", prompt.index, " ", result.reason);
  if (hit->sources.shared > 0 && (node_.cut_from_shared || fleet_.disturbed)) {
    promises_.NoteFailedRead(prompt);
  }
  for (uint32_t i = 0; i < result.count; ++i) {
    const Version version = CheckWords(prompt.NameAt(i), buffer.Chunk(i), bans_.stores());
    if (purged[version]) Violation("a purged chunk was served in a fleet: store ", version);
    if (expired[version] && node_.clock_set_at < began) {
      Violation("an expired chunk was served in a fleet: store ", version);
    }
  }
  Note(kLoadedChunks, result.count);
  return result.count;
}

void Client::CheckHoldings(Places places) {
  for (size_t i = 0; i < fleet_.prompts.size(); ++i) {
    const Prompt prompt = fleet_.prompts[i];
    const Versions undead = Undead(prompt);
    if (undead.none()) continue;
    const std::vector<Places> holders = Locate(prompt);
    for (const auto& [name, all] : tiers_) {
      const Places checked = all & places;
      if (checked.none()) continue;
      const bool held = std::ranges::count(holders, all) > 0;
      const bool owed = promises_.Owed(node_, checked, prompt);
      if (held) {
        promises_.Add(node_, checked, prompt, undead | Undead(prompt));
      } else if (owed) {
        Violation("a chunk is lost without a cause: prompt ", prompt.index, " on ", name);
      }
    }
  }
}

bool Client::Owed(const Prompt& prompt) const {
  if (promises_.Owed(node_, node_.reachable(), prompt)) return true;
  // Peers are not asked for what an earlier tier lists, even if reading it then fails.
  if (fleet_.damaged || (node_.configured[kSharedTier] && node_.cut_from_shared)) return false;
  return std::ranges::any_of(fleet_.nodes, [&](const Node& peer) {
    return fleet_.Reaches(node_, peer) &&
           promises_.Owed(peer, peer.present().reset(kSharedTier), prompt);
  });
}

void Client::CheckLookups() {
  for (const Prompt& prompt : fleet_.prompts) {
    // Only some of the others, or every node would soon have a copy of everything.
    const bool dead = Undead(prompt).none();
    if (!dice.OneIn(dead ? 2 : 5)) continue;
    if (dead) Note(kPurgedPrompts);
    if (Load(prompt) < prompt.chunks && Owed(prompt)) {
      Violation("a chunk of the fleet is not served: prompt ", prompt.index);
    }
  }
}

std::vector<std::string> Client::Obstacles() const {
  std::vector<std::string> names;
  const Places away =
      (bans_.Remembered(node_) | node_.configured) & ~node_.reachable() & ~node_.retired;
  for (const PlaceName place : {kFirstDrive, kSecondDrive, kSharedTier}) {
    if (!away[place]) continue;
    const bool by_name = place == kSharedTier && node_.configured[place];
    names.push_back(by_name ? "tier shared" : node_.LocationOf(place));
  }
  for (const Node& peer : fleet_.nodes) {
    if (node_.peers[peer.index] && !fleet_.Reaches(node_, peer)) names.push_back(peer.address());
  }
  return names;
}

void Client::Purge(const Scope& scope) {
  const absl::Duration began = Uptime();
  const std::vector<std::string> obstacles = Obstacles();
  const size_t purge = bans_.BeginPurge(node_, scope);
  promises_.NotePurge(node_, scope);
  Trace("purge ", purge, ": ", scope.Describe());
  const absl::Status status = cache_.Purge(scope.Tags(), [] { return false; });
  Trace("the purge ends: ", status.ToString());
  for (const std::string& name : Obstacles()) {
    if (std::ranges::count(obstacles, name) == 0) continue;
    if (status.ok()) Violation("a purge has succeeded without reaching ", name);
    if (!absl::StrContains(status.message(), name)) Violation("a purge does not name ", name);
    Note(kPendingPurges);
  }
  const bool may_fail = fleet_.disturbed || !obstacles.empty() || node_.replaced.any() ||
                        (promises_.MayRemember(node_) & ~node_.reachable()).any();
  if (!status.ok() && !(may_fail && absl::IsAborted(status))) {
    Violation("a purge failed: ", status.ToString());
  }
  bans_.EndPurge(purge, status.ok());
  if (!status.ok()) return;
  Note(kPurges);
  CheckErased(purge, began);
}

void Client::Retire(PlaceName place) {
  const absl::Status status = cache_.Retire(node_.LocationOf(place), [] { return false; });
  Trace("retiring ", node_.LocationOf(place), ": ", status.ToString());
  Note(kRetirements, status.ok());
  if (node_.present()[place]) return;  // It was meant for the drive that this one has replaced.
  if (!status.ok() && bans_.Remembered(node_)[place]) {
    Violation("a place that is away cannot be retired: ", status.ToString());
  }
  bans_.NoteRetirement(node_, place);
  promises_.NoteRetirement(node_, place);
}

void Client::CheckErased(size_t purge, absl::Duration began) const {
  const Versions erased = bans_.ErasedBy(purge);
  if (erased.none()) return;
  for (const PlaceName place : {kPool, kFirstDrive, kSecondDrive, kSharedTier}) {
    if (!node_.present()[place]) continue;
    const std::string location = node_.LocationOf(place);
    const auto check = [&](absl::Span<const uint64_t> words) {
      FindVersions(words, [&](Version version) {
        if (erased[version]) Violation("purged bytes are left in ", location, ": store ", version);
      });
    };
    // A daemon that has yet to learn of the purge may still write to the shared tier.
    place == kSharedTier ? world_.bucket.Scan(began, check)
                         : Scan(location + "/kvloft.data", check);
  }
}

}  // namespace kvloft::simulation
