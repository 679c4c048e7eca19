#include "server/cache/access_log/access_log.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "common/size.h"

namespace kvloft {
namespace {

// Each segment repeats the chains that are in use, so large ones waste less. But the log loses a
// whole segment at a time, so there must be several.
constexpr uint64_t kGoodSlotBytes = 512 * kKiB;
constexpr uint64_t kMinSlots = 8;
constexpr uint64_t kSlotsPerTenant = 4;

size_t CountSlots(uint64_t capacity_bytes, size_t tenants) {
  return std::min(std::max({capacity_bytes / kGoodSlotBytes, kMinSlots, tenants * kSlotsPerTenant}),
                  capacity_bytes / kPageBytes);
}

bool HasWindow(const LoggedAccess& access) {
  return std::ranges::any_of(access.space.groups,
                             [](const auto& group) { return group.window_chunks > 0; });
}

}  // namespace

AccessLog::AccessLog(uint64_t capacity_bytes, size_t tenants)
    : slot_count_(CountSlots(capacity_bytes, tenants)),
      limits_{static_cast<uint32_t>(capacity_bytes / slot_count_ / kPageBytes * kPageBytes),
              kMaxReplayCost / slot_count_},
      slots_(slot_count_) {}

void AccessLog::AddLookup(const Chain& chain, uint32_t start, const Hit& hit, uint64_t session,
                          uint64_t engine_bytes) {
  LoggedAccess access = Describe(LoggedAccess::Kind::kLookup, chain, start, hit.end);
  access.held_end = std::clamp<size_t>(hit.held_end, access.end, access.keys.size());
  access.session = session;
  access.engine_bytes = engine_bytes;
  if (HasWindow(access)) {
    for (const FoundChunk& found : hit.chunks) access.Mark(found.index);
  }
  Append(access);
}

void AccessLog::AddStore(const Chain& chain, uint32_t start, uint32_t end,
                         absl::FunctionRef<bool(size_t)> has) {
  LoggedAccess access = Describe(LoggedAccess::Kind::kStore, chain, start, end);
  if (HasWindow(access)) {
    for (size_t index = chain.Index(access.start, 0); index < chain.Index(access.end, 0); ++index) {
      if (has(index)) access.Mark(index);
    }
  }
  Append(access);
}

void AccessLog::AddEnding(const Chain& chain, uint8_t ending) {
  LoggedAccess access = Describe(LoggedAccess::Kind::kEnding, chain, 0, 0);
  access.ending = ending;
  Append(access);
}

void AccessLog::SetAllowances(const Allowances& allowances) {
  MutexLock lock(mutex_);
  if (allowances == allowances_) return;
  allowances_ = allowances;
  Changed();
}

void AccessLog::Forget(absl::FunctionRef<bool(const Origin&)> purged) {
  for (size_t slot = 0; slot < slot_count_; ++slot) {
    std::vector<Origin> origins;
    {
      MutexLock lock(mutex_);
      origins = slots_[slot].segment.origins();
    }
    std::erase_if(origins, [&](const Origin& origin) { return !purged(origin); });
    if (!origins.empty()) Remove(slot, origins);
  }
}

LogHeader AccessLog::header() const {
  MutexLock lock(mutex_);
  return {limits_.size_bytes, allowances_};
}

std::vector<bool> AccessLog::SlotsWithin(uint64_t size_bytes) const {
  MutexLock lock(mutex_);
  std::vector<const Slot*> latest_first;
  latest_first.reserve(slots_.size());
  for (const Slot& slot : slots_) latest_first.push_back(&slot);
  std::ranges::sort(latest_first, std::greater(), &Slot::opened);
  std::vector<bool> within(slots_.size());
  uint64_t pages = 0;
  for (const Slot* slot : latest_first) {
    pages += PagesFor(slot->segment.bytes().size());
    within[slot - slots_.data()] = pages * kPageBytes <= size_bytes;
  }
  return within;
}

AccessLog::SlotChange AccessLog::ChangeSince(size_t slot, Cursor& cursor, bool may_grow) const {
  MutexLock lock(mutex_);
  absl::string_view bytes = slots_[slot].segment.bytes();
  if (!may_grow) bytes = bytes.substr(0, cursor.size_bytes);
  const Cursor former = std::exchange(cursor, {slots_[slot].revision, bytes.size()});
  if (former.revision == cursor.revision) {
    return {former.size_bytes, std::string(bytes.substr(former.size_bytes))};
  }
  SlotChange change{0, std::string(bytes)};
  change.bytes.resize(std::max(bytes.size(), former.size_bytes));
  return change;
}

uint64_t AccessLog::version() const {
  MutexLock lock(mutex_);
  return version_;
}

void AccessLog::Wake() {
  MutexLock lock(mutex_);
  Changed();
}

void AccessLog::AwaitChange(uint64_t version, absl::Duration timeout) {
  MutexLock lock(mutex_);
  if (version_ == version) changed_.WaitFor(mutex_, timeout);
}

LoggedAccess AccessLog::Describe(LoggedAccess::Kind kind, const Chain& chain, uint32_t start,
                                 uint32_t end) const {
  const Namespace& space = chain.space();
  const uint32_t positions =
      std::min<size_t>(chain.positions(), limits_.MaxPositions(space.groups()));
  LoggedAccess access{
      .kind = kind,
      .start = std::min(start, positions),
      .space = {.id = space.id(),
                .origin = {space.tenant_tag(), space.name_tag(), chain.stamp().generation},
                .chunk_tokens = space.spec().chunk_tokens},
      .keys = std::vector<Key>(positions)};
  access.end = access.held_end = std::clamp(end, access.start, positions);
  for (const GroupSpec& group : space.spec().groups) {
    access.space.groups.push_back({static_cast<uint32_t>(group.chunk_bytes), group.window_chunks});
  }
  for (uint32_t i = 0; i < positions; ++i) access.keys[i] = chain.ids()[chain.Index(i, 0)].key;
  return access;
}

void AccessLog::Append(LoggedAccess& access) {
  if (access.keys.empty()) return;
  const NameTag tenant = access.space.origin.tenant;
  MutexLock lock(mutex_);
  access.number = ++last_number_;
  const auto open = open_.find(tenant);
  if (open == open_.end() || !open->second->segment.Append(access, limits_)) {
    if (open != open_.end()) open->second->segment.Close();
    TakeSlot(tenant).segment.Append(access, limits_);
  }
  Changed();
}

AccessLog::Slot& AccessLog::TakeSlot(NameTag tenant) {
  std::map<NameTag, int64_t> segments = {{tenant, 1}};  // The new one counts.
  for (const Slot& slot : slots_) ++segments[slot.tenant];
  Slot& slot = *std::ranges::min_element(slots_, {}, [&](const Slot& each) {
    return std::tuple(each.opened != 0, -segments[each.tenant], each.opened);
  });
  std::erase_if(open_, [&](const auto& open) { return open.second == &slot; });
  slot = {.tenant = tenant, .opened = last_number_, .revision = slot.revision + 1};
  open_[tenant] = &slot;
  return slot;
}

// The segment is written anew, because a later record may share the keys of one that goes.
void AccessLog::Remove(size_t slot, const std::vector<Origin>& purged) {
  MutexLock lock(mutex_);
  Slot& rewritten = slots_[slot];
  LogSegment kept;
  ForEachAccess({rewritten.segment.bytes()}, kMaxReplayCost, [&](const LoggedAccess& access) {
    if (std::ranges::count(purged, access.space.origin) == 0) kept.Append(access, limits_);
  });
  const auto open = open_.find(rewritten.tenant);
  if (open == open_.end() || open->second != &rewritten) {
    kept.Close();
    if (kept.bytes().empty()) rewritten.tenant = rewritten.opened = 0;
  }
  rewritten.segment = std::move(kept);
  ++rewritten.revision;
  Changed();
}

void AccessLog::Changed() {
  ++version_;
  changed_.SignalAll();
}

}  // namespace kvloft
