#include "server/cache/restart/persistence.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <optional>
#include <system_error>
#include <utility>

#include "common/clock.h"
#include "common/hang_watch.h"
#include "common/log.h"
#include "common/size.h"
#include "server/arena/format/access_log_name.h"
#include "server/cache/access_log/log_file.h"
#include "server/cache/restart/replay.h"

namespace kvloft {
namespace {

constexpr uint64_t kMinLogBytes = 256 * kKiB;
constexpr uint64_t kMaxLogBytes = 16 * kMiB;
// The log takes its size once in the heap and once in the pool's folder, and as much again for the
// indexes of its open segments. Those three take at most a quarter of the histories' share.
constexpr uint64_t kMemoryPerLogByte = 3;
constexpr uint64_t kBudgetPerLogByte = 96;
// A tier's bookkeeping may take 1 MiB beyond a share of its size. The logs get this much of that.
constexpr uint64_t kTierSlackBytes = 768 * kKiB;
constexpr absl::Duration kHungRead = absl::Seconds(5);
// The pool is memory, so a slow read or write there only means a busy machine.
constexpr absl::Duration kPoolTimeout = absl::Seconds(30);
// An allowance is stored in whole minutes' worth, or its growth would keep an idle daemon writing.
constexpr uint64_t kAllowanceStepsPerDay = 1440;
// An allowance is stored as an integer, within this bound.
constexpr double kMaxAllowanceBytes = 0x1p62;

// Returns nothing if the storage hangs.
std::string ReadLog(const std::string& folder, absl::Duration timeout) {
  // The memory limit may be lower than it was, and parsing takes three times the file's size.
  const uint64_t max_bytes = std::min(LogHeader::kMaxBytes + kMaxLogBytes,
                                      MemoryBudget::OfProcess().largest_buffer_bytes() / 4);
  const auto bytes = std::make_shared<std::string>();
  const auto read = [bytes, folder, max_bytes] { *bytes = LogFile::Read(folder, max_bytes); };
  return RunUnlessItHangs(read, timeout) ? std::move(*bytes) : "";
}

// Returns nothing if the storage hangs, and the earliest time if there is no log.
std::optional<std::filesystem::file_time_type> LastWriteOfLog(const std::string& folder,
                                                              absl::Duration timeout) {
  const auto time = std::make_shared<std::filesystem::file_time_type>();
  const auto read = [time, path = std::filesystem::path(folder) / kAccessLogName] {
    std::error_code ignored;
    *time = std::filesystem::last_write_time(path, ignored);
  };
  return RunUnlessItHangs(read, timeout) ? std::optional(*time) : std::nullopt;
}

// These two return the number for LogWriter::Follow. The pool counts each loss of its files as an
// error, and a drive whose folder is made anew gets a new id.
std::optional<uint64_t> FilesOf(const TierState& pool) {
  return pool.healthy ? std::optional(pool.io_errors) : std::nullopt;
}

std::optional<uint64_t> FilesOf(const PlaceReport& drive) {
  return drive.reachable && !drive.ids.empty() ? std::optional(drive.ids.front()) : std::nullopt;
}

}  // namespace

Persistence::Persistence(const TierStack& tiers, const Retention& retention, Feedback& feedback,
                         ThreadPool& workers, size_t tenants, absl::Duration drive_timeout)
    : tiers_(tiers),
      retention_(retention),
      feedback_(feedback),
      workers_(workers),
      drive_timeout_(drive_timeout),
      folders_(FindFolders()),
      log_(std::make_shared<AccessLog>(ClaimCapacityBytes(), tenants + 1)),
      ledger_changes_(retention.ledger_changes()) {
  for (Level level = 1; level < tiers.end_level(); ++level) {
    if (!tiers.guard(level).config().write_budget_bytes) continue;
    budgets_[level] = TagOf(tiers.StateAt(level).name);
  }
  feedback.accesses.LogTo(log_);
  Restore();
  for (const Folder& folder : folders_) {
    if (folder.level == kPoolLevel) {
      writers_.emplace_back(log_, folder.path, LogWriter::Medium::kPool, 2 * kMaxLogBytes,
                            std::max(kPoolTimeout, drive_timeout));
    } else {
      const auto drives = std::ranges::count(folders_, folder.level, &Folder::level);
      writers_.emplace_back(log_, folder.path, LogWriter::Medium::kDrive, kTierSlackBytes / drives,
                            drive_timeout);
    }
  }
  Flush();
}

void Persistence::Tick() {
  Follow();
  const uint64_t changes = retention_.ledger_changes();
  if (ledger_changes_.exchange(changes) != changes) workers_.Post([this] { ForgetPurged(); });
}

void Persistence::Flush() {
  Follow();
  ForgetPurged();
  for (LogWriter& writer : writers_) writer.BeginFlush();
  for (LogWriter& writer : writers_) writer.AwaitFlush();
}

std::vector<Persistence::Folder> Persistence::FindFolders() const {
  std::vector<Folder> folders = {{kPoolLevel, 0, tiers_.pool().Place().location}};
  for (Level level = 1; level < tiers_.end_level(); ++level) {
    if (tiers_.guard(level).config().read_only || !tiers_.traits(level).stores_chunks) continue;
    const std::vector<PlaceReport> places = tiers_.tier(level).Places();
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i].kind == PlaceKind::kDrive) folders.push_back({level, i, places[i].location});
    }
  }
  return folders;
}

// The log is never larger than the largest tier, which only matters for a tiny one.
uint64_t Persistence::ClaimCapacityBytes() {
  uint64_t largest_bytes = 0;
  for (Level level = kPoolLevel; level < tiers_.end_level(); ++level) {
    largest_bytes = std::max(largest_bytes, tiers_.StateAt(level).capacity_bytes);
  }
  MemoryBudget& budget = MemoryBudget::OfProcess();
  const uint64_t size_bytes =
      std::clamp(std::min(largest_bytes, budget.limit_bytes() / kBudgetPerLogByte), kMinLogBytes,
                 kMaxLogBytes);
  // The smallest log is not worth refusing.
  return budget.TryGrowHistory(memory_, size_bytes * kMemoryPerLogByte) ? size_bytes : kMinLogBytes;
}

// The pool's file is the most recent, so a drive's is read only for what that one lacks. A drive
// that was out of service has an old one, so the drives are tried newest first.
void Persistence::Restore() {
  if (RestoreFrom(folders_.front().path, std::max(kPoolTimeout, drive_timeout_))) return;
  const absl::Duration timeout = std::max(kHungRead, drive_timeout_);
  std::multimap<std::filesystem::file_time_type, std::string, std::greater<>> drives;
  for (const Folder& folder : folders_) {
    if (folder.level == kPoolLevel || !FilesOf(tiers_.tier(folder.level).Places()[folder.place])) {
      continue;
    }
    if (const auto time = LastWriteOfLog(folder.path, timeout)) drives.emplace(*time, folder.path);
  }
  for (const auto& [time, path] : drives) {
    if (RestoreFrom(path, timeout)) return;
  }
}

// Returns whether the folder's log had anything to replay.
bool Persistence::RestoreFrom(const std::string& folder, absl::Duration timeout) {
  const absl::Time began = SteadyClock().Now();
  const std::string file = ReadLog(folder, timeout);
  if (file.empty()) return false;
  const absl::StatusOr<LogHeader> header = LogHeader::Parse(file);
  if (!header.ok()) {
    LogWarning(folder, "/", kAccessLogName,
               " is left out and will be written anew: ", header.status().message());
    return false;
  }
  {
    MutexLock lock(mutex_);
    RestoreAllowances(header->allowances, /*late=*/false);
  }
  const uint64_t played =
      ReplayAccesses(header->SlotsIn(file), tiers_, retention_, feedback_.accesses);
  if (played == 0) return false;
  LogInfo("replayed ", played, " lookups and stores from ", folder, " in ",
          absl::ToInt64Milliseconds(SteadyClock().Now() - began), " ms");
  return true;
}

// No allowance grows for the time that the daemon was down, so no clock's setting can add any. An
// account that a drive brings late only lowers the one that has been spent from meanwhile.
void Persistence::RestoreAllowances(const Allowances& stored, bool late) {
  for (const auto& [level, name] : budgets_) {
    const auto found = stored.find(name);
    if (found == stored.end() || !restored_.insert(level).second) continue;
    TierAdmission& admission = feedback_.admission(level);
    const auto allowance_bytes = static_cast<double>(found->second);
    if (late && admission.State().allowance_bytes < allowance_bytes) continue;
    admission.SetAllowance(allowance_bytes);
  }
}

void Persistence::Follow() {
  MutexLock lock(mutex_);
  for (LogWriter& writer : writers_)
    RestoreAllowances(writer.TakeFormerAllowances(), /*late=*/true);
  Allowances allowances;
  for (const auto& [level, name] : budgets_) {
    const double left_bytes = *feedback_.admission(level).State().allowance_bytes;
    const auto step_bytes = static_cast<double>(std::max<uint64_t>(
        *tiers_.guard(level).config().write_budget_bytes / kAllowanceStepsPerDay, 1));
    allowances[name] = static_cast<int64_t>(std::clamp(
        std::floor(left_bytes / step_bytes) * step_bytes, -kMaxAllowanceBytes, kMaxAllowanceBytes));
  }
  log_->SetAllowances(allowances);
  writers_.front().Follow(FilesOf(tiers_.pool().State()));
  std::vector<PlaceReport> places;
  for (size_t i = 1; i < folders_.size(); ++i) {
    if (folders_[i].level != folders_[i - 1].level)
      places = tiers_.tier(folders_[i].level).Places();
    writers_[i].Follow(FilesOf(places[folders_[i].place]));
  }
}

void Persistence::ForgetPurged() {
  log_->Forget([this](const Origin& origin) { return retention_.Purged(origin); });
}

}  // namespace kvloft
