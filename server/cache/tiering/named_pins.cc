#include "server/cache/tiering/named_pins.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/memory_budget.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr size_t kMaxPinNameBytes = 256;
// These two are for one tenant (see FairLimiter). A chunk counts once for each pin that has it.
constexpr uint64_t kMaxNamedPins = uint64_t{1} << 16;
constexpr uint64_t kMaxNamedChunks = uint64_t{1} << 19;
// Forgetting an unpin only lets a pin through that should have been cancelled.
constexpr size_t kMaxRememberedUnpins = size_t{1} << 16;
// A ticket of 0 stands for none.
constexpr uint64_t kFirstTicket = 1;

}  // namespace

NamedPins::NamedPins(Arena& pool, TimedPins& timed_pins, const Retention& retention,
                     const Clock& clock)
    : pool_(pool),
      timed_pins_(timed_pins),
      retention_(retention),
      clock_(clock),
      pin_limiter_(kMaxNamedPins, "named pins", "unpin some, or let them expire"),
      chunk_limiter_(MemoryBudget::OfProcess().ScaledBound(kMaxNamedChunks), "chunks in named pins",
                     "unpin some, or let them expire") {}

absl::StatusOr<uint64_t> NamedPins::Add(const std::shared_ptr<const Namespace>& space,
                                        const PinParams& params) {
  KVLOFT_ASSIGN_OR_RETURN(const Name name, NameIn(*space, params.name));
  KVLOFT_RETURN_IF_ERROR(CheckKeys(params.keys, 0));
  MutexLock lock(mutex_);
  EndDeadPins();
  if (params.duration > absl::ZeroDuration() && !WasCancelled(name, params)) {
    KVLOFT_RETURN_IF_ERROR(Extend(name, space, params));
  }
  return tickets_.try_emplace(space->tenant_tag(), kFirstTicket).first->second;
}

absl::StatusOr<std::vector<Key>> NamedPins::Remove(const Namespace& space,
                                                   const UnpinParams& params) {
  KVLOFT_ASSIGN_OR_RETURN(const Name name, NameIn(space, params.name));
  MutexLock lock(mutex_);
  EndDeadPins();
  auto& remembered = unpins_[space.tenant_tag()];
  if (remembered.size() == kMaxRememberedUnpins) remembered.clear();
  Unpins& unpins = remembered[name];
  if (unpins.batch != params.batch) unpins.latest_of_other_batch = unpins.latest;
  unpins.latest = ++tickets_.try_emplace(space.tenant_tag(), kFirstTicket).first->second;
  unpins.batch = params.batch;

  std::vector<Key> unprotected = End(name);
  if (!params.drop) return std::vector<Key>();
  // Only the pool drops them, as only vLLM's own memory tier would. Any API client can pin a prompt
  // that it knows, and must not be able to take it from the drives or from other nodes.
  for (const Key& key : unprotected) {
    for (uint32_t group = 0; group < space.groups(); ++group) {
      if (const Pin pin = pool_.Find({space.space_id(group), key})) pool_.Erase(pin);
    }
  }
  return unprotected;
}

void NamedPins::Tick() {
  MutexLock lock(mutex_);
  EndDeadPins();
}

absl::StatusOr<NamedPins::Name> NamedPins::NameIn(const Namespace& space, const std::string& name) {
  if (name.empty() || name.size() > kMaxPinNameBytes) {
    return InvalidArgument("the pin's name is ", name.size(), " bytes long; give 1 to ",
                           kMaxPinNameBytes, ", such as a hash of a longer name");
  }
  const NamespaceId id = space.id();
  return Name::Digest(absl::StrCat(id.view(), name));
}

bool NamedPins::WasCancelled(const Name& name, const PinParams& params) const {
  const auto remembered = unpins_.find(TagOf(params.tenant));
  if (params.ticket == 0 || remembered == unpins_.end()) return false;
  const auto found = remembered->second.find(name);
  if (found == remembered->second.end()) return false;
  const Unpins& unpins = found->second;
  const bool same_batch = params.batch != 0 && params.batch == unpins.batch;
  return (same_batch ? unpins.latest_of_other_batch : unpins.latest) > params.ticket;
}

absl::Status NamedPins::Extend(const Name& name, const std::shared_ptr<const Namespace>& space,
                               const PinParams& params) {
  const std::string& tenant = space->spec().tenant;
  const absl::Time now = clock_.Now();
  const absl::Time until = now + std::min(params.duration, TimedPins::kLongestPin);
  const Origin stamp = retention_.NewOrigin(space->tenant_tag(), space->name_tag());
  KVLOFT_ASSIGN_OR_RETURN(const auto chain, NewChain(space, params.keys, stamp));
  auto found = pins_.find(name);
  const bool is_new = found == pins_.end();
  if (is_new && params.keys.empty()) return absl::OkStatus();
  if (!is_new) ForgetAbsentKeys(found->second);
  const uint64_t new_keys = std::ranges::count_if(
      params.keys, [&](const Key& key) { return is_new || !found->second.members.contains(key); });
  FairLimiter::Permit chunks;
  if (new_keys > 0) {
    KVLOFT_ASSIGN_OR_RETURN(chunks, chunk_limiter_.Take(tenant, new_keys * space->groups()));
  }
  if (is_new) {
    KVLOFT_ASSIGN_OR_RETURN(FairLimiter::Permit permit, pin_limiter_.Take(tenant));
    NamedPin pin{space, stamp, deadlines_.emplace(until, name), std::move(permit), {}};
    found = pins_.emplace(name, std::move(pin)).first;
  }
  NamedPin& pin = found->second;
  if (until > pin.deadline->first) {
    deadlines_.erase(pin.deadline);
    pin.deadline = deadlines_.emplace(until, name);
  }
  for (const Key& key : params.keys) {
    const auto [member, joins] = pin.members.try_emplace(key, Member{now, chunks});
    member->second.last_added = now;
    if (joins) ++pin_counts_[ChunkId{space->space_id(0), key}];
  }
  timed_pins_.AddNamed(*chain);
  return absl::OkStatus();
}

// A pin that is extended again and again would grow without end. A key that no tier has may still
// come from an engine's own cache, so it stays for as long as the longest pin lasts.
void NamedPins::ForgetAbsentKeys(NamedPin& pin) {
  const absl::Time now = clock_.Now();
  const absl::Time recently = now - TimedPins::kLongestPin;
  const Namespace& space = *pin.space;
  std::vector<Key> absent;
  for (auto& [key, member] : pin.members) {
    bool stays = member.last_added >= recently;
    for (uint32_t group = 0; !stays && group < space.groups(); ++group) {
      stays = timed_pins_.IsCached({space.space_id(group), key});
      if (stays) member.last_added = now;  // So that it is not looked for at every call.
    }
    if (!stays) absent.push_back(key);
  }
  for (const Key& key : absent) {
    Leave(space, key);
    pin.members.erase(key);
  }
}

void NamedPins::EndDeadPins() {
  const absl::Time now = clock_.Now();
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) End(deadlines_.begin()->second);
  const uint64_t changes = retention_.ledger_changes();
  if (std::exchange(ledger_changes_, changes) == changes) return;
  std::vector<Name> purged;
  for (const auto& [name, pin] : pins_) {
    if (retention_.Purged(pin.stamp)) purged.push_back(name);
  }
  for (const Name& name : purged) End(name);
}

// Returns the pin's keys that nothing else protects.
std::vector<Key> NamedPins::End(Name name) {
  std::vector<Key> unprotected;
  const auto found = pins_.find(name);
  if (found == pins_.end()) return unprotected;
  const NamedPin& pin = found->second;
  for (const auto& [key, member] : pin.members) {
    if (Leave(*pin.space, key)) unprotected.push_back(key);
  }
  deadlines_.erase(pin.deadline);
  pins_.erase(found);
  return unprotected;
}

// Takes the key out of one pin. Returns whether nothing protects it now.
bool NamedPins::Leave(const Namespace& space, const Key& key) {
  const auto count = pin_counts_.find(ChunkId{space.space_id(0), key});
  if (--count->second > 0) return false;
  pin_counts_.erase(count);
  bool kept = false;
  for (uint32_t group = 0; group < space.groups(); ++group) {
    kept = timed_pins_.RemoveNamed({space.space_id(group), key}) || kept;
  }
  return !kept;
}

}  // namespace kvloft
