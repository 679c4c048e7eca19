// The place of one drive in a disk tier. It opens the drive, takes it out of service when it fails,
// closes its files so that it can be unmounted, and opens whatever is at the path later on. Any
// thread may call it, under a lock too, apart from the calls that say that they wait.
//
// Errors and hangs do not take the last drive of a tier out at once. The tier's breaker covers that
// one, and a short fault then costs no recovery.
//
// Each bay has a thread, the keeper, for all that may hang. The keeper shares the ownership of its
// bay, so that it can be left behind. A bay's lock comes before its arena's.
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

  // Starts the keeper. `bays` are all of the tier's, this one among them.
  void Start(const std::vector<std::shared_ptr<DriveBay>>& bays);
  // Makes the first attempt, and waits for storage. The keeper makes the later ones.
  void OpenFirst();
  // How that attempt has ended, in the terms of OpenDrive. Nothing while it is under way.
  std::optional<absl::Status> FirstOutcome() const;
  // Has the keeper close the drive. AwaitStop waits for that until `patience` is used up.
  void Stop();
  void AwaitStop(absl::Duration& patience);

  // The drive if it is in service, or else null. Every lookup, read and write goes by this.
  std::shared_ptr<Drive> InService() const;
  // False while the drive's file system is full. Such a drive is still read.
  bool has_room() const { return !full_; }
  // The drive's capacity when it was last open, so that no chunk's home moves while it is away.
  uint64_t weight() const { return weight_; }
  // As a Tier's, of the drive that was opened last.
  PlaceReport Place() const;
  void AddTo(TierState& state) const;

  // The bay remembers these two for the drives to come.
  void SetRules(std::shared_ptr<const RetentionRules> rules);
  void Observe(const Observer& observer);

  // These return false, and leave `done` alone, unless the drive is in service. Errors are Drive's.
  bool Read(const ChunkId& id, absl::Span<const Bytes> pages, Tier::ReadDone& done);
  bool Write(const ChunkInfo& chunk, uint64_t checksum, const std::vector<Bytes>& pages,
             Tier::WriteDone& done);
  // For a drive that is away, these two call `done` at once with the reason. A scrub does not wait
  // for one that has been retired.
  void Probe(Tier::ProbeDone done);
  void EraseDead(Tier::EraseDone done);
  // If the drive's files have just been deleted, has them made again now and runs `then` after the
  // attempt. Otherwise it returns false.
  bool AfterRenewal(absl::AnyInvocable<void()> then);
  // Counts the drive as hung if it has a read or write of the chunk under way, and returns whether.
  bool BlameFor(const ChunkId& id);
  // Gives up a scrub or a probe that makes no progress. It is to be called once a second.
  void Tick();

 private:
  bool Serves() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Drive> BeginCall(const ChunkId& id);
  bool EndCall(const ChunkId& id, bool write, const absl::Status& status);
  void Probed(const absl::Status& status);
  void BeginErase() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Scrubbed(uint64_t number, const absl::Status& status);
  bool NeighbourIsInService() const ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Named(const absl::Status& error) const;
  void NoteError(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteFailing(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeOutOfService(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status WhyAway() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These wait for storage, on the keeper or in OpenFirst.
  void TryPin();
  bool Pause();
  void Look(Drive& drive);
  absl::Status Open(bool late);
  void DropCopiesOfNeighbours(Drive& drive) const;
  void WaitUntilMet(const std::shared_ptr<Drive>& drive);
  void PutInService(const std::shared_ptr<Drive>& drive);
  void Close();
  void RunWaiters();

  const DiskOptions options_;
  const std::string folder_;
  std::vector<std::weak_ptr<DriveBay>> neighbours_;  // Never changed after Start.
  std::atomic<uint64_t> weight_;
  std::atomic<bool> full_ = false;
  // These two belong to the one thread that opens and closes.
  std::optional<Volume> volume_;                // Where the folder was last seen.
  std::vector<std::shared_ptr<Drive>> closed_;  // Their arenas must outlive their pins.

  mutable Mutex mutex_;
  CondVar changed_;
  std::shared_ptr<Drive> drive_ ABSL_GUARDED_BY(mutex_);  // Until it is closed.
  bool in_service_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> first_outcome_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Drive> arriving_ ABSL_GUARDED_BY(mutex_);  // It is open, and waits to be met.
  PlaceReport place_ ABSL_GUARDED_BY(mutex_);
  // How many reads and writes of each chunk are under way.
  absl::flat_hash_map<ChunkId, int> calls_ ABSL_GUARDED_BY(mutex_);

  int read_errors_in_a_row_ ABSL_GUARDED_BY(mutex_) = 0;
  int write_errors_in_a_row_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t errors_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t own_errors_ ABSL_GUARDED_BY(mutex_) = 0;  // Those that were not of a read or a write.
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  ArenaUsage former_counts_ ABSL_GUARDED_BY(mutex_);  // Of the drives that were closed.
  absl::Time served_since_ ABSL_GUARDED_BY(mutex_);
  absl::Duration rest_ ABSL_GUARDED_BY(mutex_);  // After a failure, before the first attempt.
  absl::Time next_attempt_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool renewing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<absl::AnyInvocable<void()>> waiters_ ABSL_GUARDED_BY(mutex_);

  std::optional<absl::Duration> probe_waited_ ABSL_GUARDED_BY(mutex_);  // While one is under way.
  std::optional<absl::Time> probes_fail_since_ ABSL_GUARDED_BY(mutex_);
  Tier::EraseDone erase_done_ ABSL_GUARDED_BY(mutex_);
  uint64_t erases_asked_ ABSL_GUARDED_BY(mutex_) = 0;
  bool erasing_ ABSL_GUARDED_BY(mutex_) = false;  // Perhaps for a caller that was given up.
  uint64_t erase_steps_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Duration erase_stalled_ ABSL_GUARDED_BY(mutex_);

  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread keeper_;
};

}  // namespace kvloft
