// Keeps the daemon's list of places in step with what the pool and the tiers report, and knows
// which of the listed places the daemon has now. Not thread-safe.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cache/model/stats.h"
#include "server/cache/retention/erase_progress.h"
#include "server/core/place_list.h"

namespace kvloft {

class PlaceTracker {
 public:
  // By level.
  using Reports = std::vector<std::vector<PlaceReport>>;

  // Meets the pool and the drives.
  explicit PlaceTracker(const Reports& reports);

  const PlaceList& list() const { return list_; }
  const Place& pool() const { return *list_.Find(reports_[0][0]); }
  const Reports& reports() const { return reports_; }

  // A report that differs from the last one of its location.
  struct News {
    PlaceReport report;
    bool arrived = false;  // The place has just been read, or has come back within reach.
    bool has_new_list = false;
  };
  // The reports that have changed. Known places come first, so that the purges they bring do not
  // reach a place that is only being met now.
  std::vector<News> NewsAmong(const Reports& reports) const;
  void Take(const News& news);
  // Call it after Take has been given each piece of news. Peers that are no longer listed are owed
  // nothing.
  void Replace(Reports reports);

  void MergeFromPeer(const PeerPurges& told);
  // ResourceExhausted if a ledger has no room for it.
  absl::StatusOr<PurgeRecord> Purge(PurgeScope scope);
  // NotFound if nothing that is away was last seen there.
  absl::Status Retire(absl::string_view location);
  void RecordErased(const EraseProgress::Versions& versions);

  // What an erase pass of the level that begins now will have erased.
  EraseProgress::Versions VersionsAt(size_t level) const;
  bool IsRetired(size_t level) const;
  // The places that the daemon has had, and that are in none of its tiers now.
  std::vector<AbsentPlace> Absent() const;

 private:
  bool IsPresent(const Place& place) const;
  void MergeListOf(const PlaceReport& report);
  void Meet(const PlaceReport& report);
  void MeetAll();
  void ForgetUnlistedPeers();
  void RecordPeers();

  PlaceList list_;
  Reports reports_;
  bool merged_a_list_ = false;
  uint64_t run_;
  std::map<PurgeScope, uint32_t> purges_of_run_;
};

}  // namespace kvloft
