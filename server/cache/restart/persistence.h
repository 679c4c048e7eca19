// Carries what the cache has learned, and the accounts of the write budgets, over a restart. Any
// thread may call it, with no lock held.
//
// From end to end:
//
// 1. AccessTracker adds each lookup and store to the AccessLog, and Tick adds what is left of each
//    write budget. That happens in memory.
// 2. A LogWriter for the pool and one for each drive copy the log to a file in their folders.
// 3. At the next start the constructor reads the pool's file, or a drive's if a reboot has taken
//    the pool, and calls ReplayAccesses. The replayed accesses pass through step 1 again, so the
//    new log goes on from the old one, and step 2 replaces the files.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/memory_budget.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/cache/access_log/access_log.h"
#include "server/cache/access_log/log_writer.h"
#include "server/cache/feedback/feedback.h"
#include "server/cache/retention/retention.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

class Persistence {
 public:
  // Construct it before any traffic, and once `feedback` knows the tiers' sizes. `tenants` is how
  // many the settings have, and `drive_timeout` is that of LogWriter. The other arguments must
  // outlive it.
  Persistence(const TierStack& tiers, const Retention& retention, Feedback& feedback,
              ThreadPool& workers, size_t tenants, absl::Duration drive_timeout);

  // Follows the budgets, the purges, and the folders that come and go. It waits for nothing.
  void Tick();
  // Brings the files up to date, except on storage that hangs. Not for an RPC thread.
  void Flush();

 private:
  struct Folder {
    Level level;
    size_t place;  // Its index in the tier's Places.
    std::string path;
  };

  std::vector<Folder> FindFolders() const;
  uint64_t ClaimCapacityBytes();
  void Restore();
  bool RestoreFrom(const std::string& folder, absl::Duration timeout);
  void RestoreAllowances(const Allowances& stored, bool late) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Follow();
  void ForgetPurged();

  const TierStack& tiers_;
  const Retention& retention_;
  Feedback& feedback_;
  ThreadPool& workers_;
  const absl::Duration drive_timeout_;
  const std::vector<Folder> folders_;  // The pool's comes first.
  MemoryBudget::Claim memory_;
  const std::shared_ptr<AccessLog> log_;
  std::map<Level, NameTag> budgets_;  // The tiers that have one, with the tags of their names.
  std::deque<LogWriter> writers_;     // One for each folder.
  std::atomic<uint64_t> ledger_changes_;

  // It is held while readings are taken and passed on, so that an older one never follows a newer.
  Mutex mutex_{LockRank::kTierSizes};
  std::set<Level> restored_ ABSL_GUARDED_BY(mutex_);  // The budgets whose accounts were found.
};

}  // namespace kvloft
