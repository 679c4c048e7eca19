#include "server/cache/retention/place_tracker.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/random_bits.h"
#include "common/status.h"

namespace kvloft {
namespace {

bool HoldsChunks(PlaceKind kind) { return kind <= PlaceKind::kSharedTier; }

const char* KindName(PlaceKind kind) {
  if (kind == PlaceKind::kPool) return "pool";
  return kind == PlaceKind::kDrive ? "drive" : "shared tier";
}

// An empty report if there is none.
PlaceReport ReportAt(const std::vector<PlaceReport>& reports, const PlaceReport& like) {
  const auto found = std::ranges::find_if(reports, [&](const PlaceReport& report) {
    return report.kind == like.kind && report.location == like.location;
  });
  return found != reports.end() ? *found : PlaceReport();
}

}  // namespace

PlaceTracker::PlaceTracker(const Reports& reports) : reports_(reports), run_(RandomBits()) {
  std::vector<PlaceReport> all;
  std::ranges::copy(std::views::join(reports), std::back_inserter(all));
  bool recorded = false;
  bool unrecorded = false;
  for (const PlaceReport& report : all) {
    if (report.kind > PlaceKind::kDrive) continue;
    if (report.places != nullptr) MergeListOf(report);
    recorded = recorded || report.places != nullptr;
    unrecorded = unrecorded || report.history == PlaceReport::History::kUnrecorded;
  }
  if (unrecorded && !recorded) list_.Inherit(all);
  // What shared tiers and peers have told already is left for the first round of news.
  for (PlaceReport& report : std::views::join(reports_)) {
    if (report.kind > PlaceKind::kDrive) report = {report.kind, report.location};
  }
  MeetAll();
  RecordPeers();
}

// A drive that has been away may list debts to peers that have been paid meanwhile. If this daemon
// already knows the purges as applying to the drive, it has had the same debts, so its own list
// says whether they are still owed.
void PlaceTracker::MergeListOf(const PlaceReport& report) {
  PlaceList theirs = *report.places;
  if (const Place* const known = list_.Find(report); known != nullptr && !known->location.empty()) {
    for (const Place& debt : report.places->places()) {
      if (debt.kind == PlaceKind::kPeer && !debt.retired &&
          known->purges->NewPurgesIn(*debt.purges).empty()) {
        theirs.Forget(debt.id);
      }
    }
  }
  list_.Merge(theirs);
}

// A retired place stays so until it is within reach again.
void PlaceTracker::Meet(const PlaceReport& report) {
  if (!HoldsChunks(report.kind) || !report.identified()) return;
  if (report.reachable || !list_.IsRetired(report.location)) list_.Meet(report);
}

// Places that have been met come first, as in NewsAmong. Empty folders come last, so that they can
// take the ledger of one that has been used.
void PlaceTracker::MeetAll() {
  std::vector<PlaceReport> all;
  std::ranges::copy(std::views::join(reports_), std::back_inserter(all));
  std::ranges::sort(all, {}, [this](const PlaceReport& report) {
    return std::tuple(list_.Find(report) == nullptr, report.history == PlaceReport::History::kNone,
                      report.kind);
  });
  for (const PlaceReport& report : all) Meet(report);
}

std::vector<PlaceTracker::News> PlaceTracker::NewsAmong(const Reports& reports) const {
  std::vector<News> news;
  for (size_t level = 0; level < reports.size(); ++level) {
    if (reports[level] == reports_[level]) continue;
    for (const PlaceReport& report : reports[level]) {
      PlaceReport former = ReportAt(reports_[level], report);
      former.storing_places = report.storing_places;
      if (former == report) continue;
      const bool arrived = HoldsChunks(report.kind) && report.identified() &&
                           (!former.identified() || former.ids != report.ids ||
                            (report.reachable && !former.reachable));
      news.push_back({report, arrived, report.places != nullptr && report.places != former.places});
    }
  }
  std::ranges::partition(news, [this](const News& each) {
    return !HoldsChunks(each.report.kind) || list_.Find(each.report) != nullptr;
  });
  return news;
}

void PlaceTracker::Take(const News& news) {
  const PlaceReport& report = news.report;
  if (news.has_new_list) {
    MergeListOf(report);
    merged_a_list_ = merged_a_list_ || HoldsChunks(report.kind);
  }
  Meet(report);
  const Place* const awaited = list_.FindAwaited(report.location);
  if (report.kind != PlaceKind::kPeer || awaited == nullptr) return;
  const std::shared_ptr<const PurgeLedger> owed = list_.OwedTo(report.location);
  const bool settled =
      owed == nullptr ? report.reachable : report.identified() && *owed == *report.purges;
  if (settled) list_.Forget(awaited->id);
}

void PlaceTracker::Replace(Reports reports) {
  reports_ = std::move(reports);
  // An old list may still await places that have turned up since.
  if (std::exchange(merged_a_list_, false)) MeetAll();
  ForgetUnlistedPeers();
  RecordPeers();
}

void PlaceTracker::RecordPeers() {
  list_.RecordPeers([this](const Place& drive) {
    return std::ranges::any_of(std::views::join(reports_), [&](const PlaceReport& report) {
      return report.reachable && list_.Find(report) == &drive;
    });
  });
}

// Pods come and go with their addresses. One that comes back learns the purges from its group.
void PlaceTracker::ForgetUnlistedPeers() {
  const auto is_resolving = [](const PlaceReport& report) {
    return report.kind == PlaceKind::kPeerGroup && !report.reachable;
  };
  const bool resolving = std::ranges::any_of(std::views::join(reports_), is_resolving);
  std::vector<Place> unlisted;
  for (const Place& place : list_.places()) {
    if (place.kind == PlaceKind::kPeer && !IsPresent(place)) unlisted.push_back(place);
  }
  for (const Place& place : unlisted) {
    // A DNS name has no port. It is listed until it resolves, and its addresses are then owed.
    const bool is_name = !absl::StrContains(place.location, ':');
    for (const PlaceReport& report : std::views::join(reports_)) {
      if (!place.retired && report.dns_name == place.location) {
        list_.CopyOwedPurges(place.id, report.kind, report.location);
      }
    }
    if (is_name || !resolving) list_.Forget(place.id);
  }
}

void PlaceTracker::MergeFromPeer(const PeerPurges& told) {
  // A daemon that only serves peers cannot tell from its settings that the first release had it as
  // a peer.
  const auto has_peer_tier = [](const PlaceReport& report) {
    return report.kind == PlaceKind::kPeerGroup;
  };
  if (std::ranges::none_of(std::views::join(reports_), has_peer_tier)) list_.InheritPeers();
  list_.MergeFromPeer(told);
  list_.EnsurePeerGroup();
  RecordPeers();
}

absl::StatusOr<PurgeRecord> PlaceTracker::Purge(PurgeScope scope) {
  if (purges_of_run_.size() > PurgeLedger::kMaxEntries) {
    purges_of_run_.clear();
    run_ = RandomBits();
  }
  const auto earlier = purges_of_run_.find(scope);
  const PurgeRecord record{scope, run_, earlier != purges_of_run_.end() ? earlier->second + 1 : 1};
  KVLOFT_RETURN_IF_ERROR(list_.CheckRoomFor(record));
  purges_of_run_[scope] = record.count;
  for (const PlaceReport& report : std::views::join(reports_)) {
    if (report.kind == PlaceKind::kPeer || (HoldsChunks(report.kind) && !report.identified())) {
      list_.Await(report.kind, report.location);
    }
  }
  list_.AddToAll({record});
  return record;
}

absl::Status PlaceTracker::Retire(absl::string_view location) {
  location = absl::StripSuffix(location, "/");  // As a shell completes a folder's name.
  if (location.empty()) return InvalidArgument("name the path, URL or address to retire");
  bool in_use = false;
  std::vector<std::string> away;
  std::vector<PlaceId> retired;
  for (const PlaceReport& report : std::views::join(reports_)) {
    if (report.kind == PlaceKind::kPeerGroup) continue;
    if (!report.reachable) away.push_back(report.location);
    if (report.location != location) continue;
    in_use = report.reachable;
    if (!in_use) list_.Await(report.kind, report.location);
  }
  for (const Place& place : list_.places()) {
    if (place.location == location && !(in_use && IsPresent(place))) retired.push_back(place.id);
  }
  const auto was_retired = [this](PlaceId id) { return list_.Find(id)->retired; };
  if (in_use && std::ranges::all_of(retired, was_retired)) {
    return absl::FailedPreconditionError(absl::StrCat(
        location, " is in use; take it out of the settings and restart the daemon first"));
  }
  for (const PlaceId id : retired) list_.Retire(id);
  if (!retired.empty()) return absl::OkStatus();
  for (const AbsentPlace& place : Absent()) away.push_back(place.location);
  return absl::NotFoundError(absl::StrCat(
      "this daemon has had no storage or peer at ", location, "; ",
      away.empty() ? "nothing is away" : "these are away: " + absl::StrJoin(away, ", ")));
}

void PlaceTracker::RecordErased(const EraseProgress::Versions& versions) {
  for (const auto& [id, version] : versions) list_.RecordErased(id, version);
}

EraseProgress::Versions PlaceTracker::VersionsAt(size_t level) const {
  EraseProgress::Versions versions;
  for (const PlaceReport& report : reports_[level]) {
    const Place* const place = HoldsChunks(report.kind) ? list_.Find(report) : nullptr;
    if (place != nullptr && !place->retired) {
      versions.emplace_back(place->id, place->purges->version());
    }
  }
  return versions;
}

bool PlaceTracker::IsRetired(size_t level) const {
  return !reports_[level].empty() &&
         std::ranges::all_of(reports_[level], [this](const PlaceReport& report) {
           return !report.reachable && list_.IsRetired(report.location);
         });
}

std::vector<AbsentPlace> PlaceTracker::Absent() const {
  std::vector<AbsentPlace> absent;
  for (const Place& place : list_.places()) {
    if (!HoldsChunks(place.kind) || place.retired || IsPresent(place)) continue;
    const auto same = std::ranges::find(absent, place.location, &AbsentPlace::location);
    AbsentPlace& entry =
        same != absent.end()
            ? *same
            : absent.emplace_back(AbsentPlace{KindName(place.kind), place.location});
    entry.purge_pending = entry.purge_pending || place.purge_pending();
  }
  return absent;
}

// A tier answers for whatever lies at a location that it has not been able to read.
bool PlaceTracker::IsPresent(const Place& place) const {
  return std::ranges::any_of(std::views::join(reports_), [&](const PlaceReport& report) {
    if (place.acquaintance != Acquaintance::kMet || !report.identified()) {
      return report.kind == place.kind && report.location == place.location;
    }
    return list_.Find(report) == &place;
  });
}

}  // namespace kvloft
