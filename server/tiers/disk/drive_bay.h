// A DriveBay is the slot for one path of a disk tier, and outlives the drives that come and go
// there. It opens the drive, takes it out of service when it fails, closes its files so that it can
// be unmounted, and later opens whatever is at the path. Any thread may call it, also while holding
// a lock, except for the calls that say that they wait.
//
// The other bays of the tier are its neighbours. If no neighbour is in service, errors and hangs do
// not take the drive out at once. The tier's circuit breaker covers that case, so a short fault
// does not cost a reopening and a scan of the table.
//
// Each bay has a supervisor thread for all the work that may hang. That thread shares the ownership
// of the bay, so a daemon that stops can abandon it. A bay's lock is taken before its arena's.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/drive.h"

namespace kvloft {

class DriveBay : public std::enable_shared_from_this<DriveBay> {
 public:
  DriveBay(DiskOptions options, std::string folder);

  // Starts the supervisor. `bays` are all of the tier's bays, including this one.
  void Start(const std::vector<std::shared_ptr<DriveBay>>& bays);
  // Makes the first attempt to open the drive, and waits for storage. The supervisor makes the
  // later ones.
  void OpenFirst();
  // Returns the status that OpenDrive gave that attempt, or nothing while it is under way.
  std::optional<absl::Status> FirstOutcome() const;
  // Stop tells the supervisor to close the drive. AwaitStop waits for that for at most `time_left`,
  // from which it subtracts the wait, and then abandons the thread.
  void Stop();
  void AwaitStop(absl::Duration& time_left);

  // Returns the drive if it is in service, and null otherwise.
  std::shared_ptr<Drive> InService() const;
  // False while the drive's file system is full. Such a drive is still read.
  bool has_room() const { return !full_; }
  // Returns the drive's capacity when it was last open. It does not drop to zero while the drive is
  // out of service, so chunks hash to the same drives as before.
  uint64_t weight() const { return weight_; }
  // Describes the drive that was opened last, for Tier::Places.
  PlaceReport Place() const;
  void AddTo(TierState& state) const;

  // The bay also applies these two to each drive that it opens later.
  void SetRules(std::shared_ptr<const RetentionRules> rules);
  void Observe(const Observer& observer);

  // These return false, and do not consume `done`, unless the drive is in service. Their errors are
  // those of Drive.
  bool Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone& done);
  bool Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source, Tier::WriteDone& done);
  // If the drive is out of service, these two call `done` at once with the reason. EraseDead
  // succeeds instead if the operator has retired the drive, and waits for one that is joining.
  void Probe(Tier::ProbeDone done);
  void EraseDead(Tier::EraseDone done);
  // If the drive's files have just been deleted, this has the supervisor create new ones now, and
  // run `then` after the attempt. Otherwise it returns false.
  bool AfterRenewal(absl::AnyInvocable<void()> then);
  // Returns whether the drive has a read or write of the chunk under way. If so, the drive counts
  // as hung, and leaves service if a neighbour can take over.
  bool BlameFor(const ChunkId& id);
  // Times out an erasure or a probe that makes no progress. The tier calls it once a second.
  void Tick();

 private:
  bool Serves() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Drive> BeginCall(const ChunkId& id);
  bool EndCall(const ChunkId& id, bool write, const absl::Status& status);
  void Probed(const absl::Status& status);
  void BeginErase() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseEnded(uint64_t number, const absl::Status& status);
  bool NeighbourIsInService() const ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status WithFolder(const absl::Status& error) const;
  void RecordError(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkFailing(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeOutOfService(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status WhyOutOfService() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These wait for storage, and run on the supervisor or within OpenFirst.
  void Supervise();
  bool WaitForWork();
  void CheckHealth(Drive& drive);
  absl::Status Open(bool late);
  void DropCopiesOfNeighbours(Drive& drive) const;
  void WaitUntilListed(const std::shared_ptr<Drive>& drive);
  void PutInService(const std::shared_ptr<Drive>& drive);
  void Close();
  void RunWaiters();

  const DiskOptions options_;
  const std::string folder_;
  std::vector<std::weak_ptr<DriveBay>> neighbours_;  // Never changed after Start.
  std::atomic<uint64_t> weight_;
  std::atomic<bool> full_ = false;
  // These two belong to the one thread that opens and closes.
  std::optional<Volume> volume_;  // Where the folder was last seen.
  // A closed drive stays here until its arena has no pins.
  std::vector<std::shared_ptr<Drive>> closed_;

  mutable Mutex mutex_{LockRank::kTier};
  CondVar changed_;
  // It stays set after the drive leaves service, until the files are closed.
  std::shared_ptr<Drive> drive_ ABSL_GUARDED_BY(mutex_);
  bool in_service_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> first_outcome_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  // A drive that is open, and waits for the cache to add it to the list of places.
  std::shared_ptr<Drive> joining_ ABSL_GUARDED_BY(mutex_);
  PlaceReport place_ ABSL_GUARDED_BY(mutex_);
  // How many reads and writes of each chunk are under way.
  absl::flat_hash_map<ChunkId, int> calls_ ABSL_GUARDED_BY(mutex_);

  int read_errors_in_a_row_ ABSL_GUARDED_BY(mutex_) = 0;
  int write_errors_in_a_row_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t errors_ ABSL_GUARDED_BY(mutex_) = 0;
  // The errors that were not those of a read or a write, which the cache counts itself.
  uint64_t own_errors_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  // The counters of the drives that were closed.
  ArenaUsage former_counts_ ABSL_GUARDED_BY(mutex_);
  absl::Time served_since_ ABSL_GUARDED_BY(mutex_);
  // The pause between a failure and the first attempt to reopen.
  absl::Duration backoff_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_attempt_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // The drive has lost its files, and `waiters_` are to run after the attempt to create new ones.
  bool renewing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<absl::AnyInvocable<void()>> waiters_ ABSL_GUARDED_BY(mutex_);

  // How long the current probe has taken. It is unset if there is none.
  std::optional<absl::Duration> probe_waited_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> probes_fail_since_ ABSL_GUARDED_BY(mutex_);
  Tier::EraseDone erase_done_ ABSL_GUARDED_BY(mutex_);
  uint64_t erases_asked_ ABSL_GUARDED_BY(mutex_) = 0;
  // The drive is erasing, perhaps for a caller that has timed out.
  bool erasing_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t erase_steps_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration erase_stalled_ ABSL_GUARDED_BY(mutex_);

  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread supervisor_;
};

}  // namespace kvloft
