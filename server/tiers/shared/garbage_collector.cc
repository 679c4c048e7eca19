#include "server/tiers/shared/garbage_collector.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "server/tiers/shared/files.h"

namespace kvloft {
namespace {

constexpr size_t kPacksAtATime = 512;
// More are left to the next sweep.
constexpr size_t kMaxStrays = size_t{1} << 20;
// Sweeps for mere doubt take at most this part of the time.
constexpr int kPausePerSweepTime = 20;
// The other threads stay free for polls.
constexpr size_t kRemnantsAtATime = 16;

}  // namespace

absl::StatusOr<bool> GarbageCollector::DeleteSome() {
  const std::vector<PackName> doomed = context_.catalog.Doomed(kPacksAtATime);
  std::vector<absl::Status> deleted(doomed.size());
  KVLOFT_RETURN_IF_ERROR(context_.chores.ForEach(doomed.size(), [&](size_t i) {
    if (!context_.read_only) deleted[i] = context_.store->Delete(doomed[i].Path());
    if (deleted[i].ok())
      context_.catalog.NoteDeleted(doomed[i].id, /*publish=*/!context_.read_only);
    return absl::IsDeadlineExceeded(deleted[i]) ? deleted[i] : absl::OkStatus();
  }));
  absl::Status status;
  uint64_t stuck_bytes = 0;
  for (size_t i = 0; i < doomed.size(); ++i) {
    status.Update(deleted[i]);
    if (!deleted[i].ok()) stuck_bytes += doomed[i].size_bytes();
  }
  context_.catalog.SetStuckBytes(stuck_bytes);
  if (!status.ok()) return status;
  if (doomed.size() == kPacksAtATime) return false;
  KVLOFT_RETURN_IF_ERROR(FinishSweep());
  return true;
}

absl::Status GarbageCollector::ExamineUnfinished() {
  std::vector<PackName> packs = context_.catalog.Unfinished(context_.grace, kPacksAtATime);
  const size_t overdue = packs.size();
  for (; packs.size() < kPacksAtATime && !new_strays_.empty(); new_strays_.pop_back()) {
    packs.push_back(new_strays_.back());
  }
  KVLOFT_RETURN_IF_ERROR(context_.chores.ForEach(
      packs.size(), [&](size_t i) { return Examine(packs[i], /*overdue=*/i < overdue); }));
  if (packs.size() == kPacksAtATime) context_.bell.Ring();
  return absl::OkStatus();
}

absl::Status GarbageCollector::Examine(const PackName& name, bool overdue) {
  absl::StatusOr<PackContents> contents = ReadFooter(*context_.store, name);
  if (contents.ok()) {
    context_.catalog.Adopt(std::make_shared<PackContents>(*std::move(contents)));
  } else if (!IsAboutTheFile(contents.status())) {
    return contents.status();
  } else if (absl::IsInvalidArgument(contents.status())) {
    context_.catalog.NoteDeleted(name.id, /*publish=*/false);  // Another version's, so it stays.
  } else if (overdue) {
    context_.catalog.MarkForDeletion(name.id, Change::kDiscarded);
  }
  return absl::OkStatus();
}

bool GarbageCollector::BeforePoll() {
  MutexLock lock(mutex_);
  if (found_) found_before_poll_ = std::exchange(found_, std::nullopt);
  return found_before_poll_.has_value();
}

absl::Status GarbageCollector::AfterPoll() {
  const absl::Time now = context_.clock.Now();
  if (found_before_poll_) {
    const Strays strays = *std::exchange(found_before_poll_, std::nullopt);
    std::shared_ptr<const PurgeLedger> purges = std::exchange(sweeping_for_, nullptr);
    sweep_took_ = now - sweep_began_;
    if (!strays.ok()) {
      next_sweep_ = now + context_.grace;
      return strays.status();
    }
    context_.catalog.EndSweep(*strays);
    new_strays_.assign(strays->begin(), strays->end());
    if (strays->size() == kMaxStrays) {
      SweepSoon();
    } else {
      listed_for_ = std::move(purges);
    }
  }
  if (context_.catalog.TakeDoubt()) {
    next_sweep_ =
        std::min(next_sweep_, now + std::max(context_.grace, kPausePerSweepTime * sweep_took_));
  }
  if (sweeping_for_ == nullptr && now >= next_sweep_) BeginSweep();
  return absl::OkStatus();
}

void GarbageCollector::BeginSweep() {
  next_sweep_ = absl::InfiniteFuture();
  sweep_began_ = context_.clock.Now();
  sweeping_for_ = context_.catalog.rules()->purges;
  context_.catalog.BeginSweep();
  context_.chores.Post([this] {
    Strays strays = FindStrays();
    MutexLock lock(mutex_);
    found_ = std::move(strays);
    context_.bell.Ring();
  });
}

GarbageCollector::Strays GarbageCollector::FindStrays() {
  std::vector<PackName> strays;
  KVLOFT_RETURN_IF_ERROR(ForEachName(*context_.store, kPackFolder, [&](const std::string& path) {
    const std::optional<PackName> name = PackName::Parse(path);
    if (name && !context_.catalog.NoteListed(name->id) && strays.size() < kMaxStrays) {
      strays.push_back(*name);
    }
  }));
  return strays;
}

// Remnants come last, because every deletion may leave one, also another daemon's.
absl::Status GarbageCollector::FinishSweep() {
  std::optional<absl::Status> erased;
  {
    MutexLock lock(mutex_);
    erased.swap(erased_);
  }
  if (erased) {
    std::shared_ptr<const PurgeLedger> purges = std::exchange(erasing_for_, nullptr);
    if (erased->ok()) {
      swept_for_ = std::move(purges);
    } else {
      next_sweep_ = std::min(next_sweep_, context_.clock.Now() + context_.grace);
    }
  }
  if (erasing_for_ == nullptr && listed_for_ != nullptr) {
    erasing_for_ = std::exchange(listed_for_, nullptr);
    context_.chores.Post([this] {
      absl::Status status = EraseRemnants(kPackFolder);
      if (status.ok()) status = EraseRemnants(kJournalFolder);
      MutexLock lock(mutex_);
      erased_ = std::move(status);
      context_.bell.Ring();
    });
  }
  return erased.value_or(absl::OkStatus());
}

// One that cannot be erased is an error, but does not keep the others.
absl::Status GarbageCollector::EraseRemnants(const std::string& folder) {
  absl::Status status;
  ObjectPage page;
  do {
    KVLOFT_ASSIGN_OR_RETURN(page, context_.store->ListRemnants(folder, page.next));
    const std::vector<std::string>& names = page.names;
    std::vector<absl::Status> lanes(std::min(kRemnantsAtATime, names.size()));
    KVLOFT_RETURN_IF_ERROR(context_.chores.ForEach(lanes.size(), [&](size_t lane) {
      for (size_t i = lane; i < names.size(); i += lanes.size()) {
        absl::Status one = context_.store->Delete(names[i]);
        if (absl::IsDeadlineExceeded(one) || absl::IsUnavailable(one)) return one;
        lanes[lane].Update(one);
      }
      return absl::OkStatus();
    }));
    for (const absl::Status& lane : lanes) status.Update(lane);
  } while (!page.next.empty());
  return status;
}

}  // namespace kvloft
