#include "server/tiers/disk/disk_tier.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/hang_watch.h"
#include "common/log.h"
#include "common/status.h"
#include "server/arena/format/arena_files.h"
#include "server/arena/format/arena_inspection.h"
#include "server/numa/binding.h"
#include "server/numa/topology.h"
#include "server/tiers/disk/drive_bay.h"
#include "server/tiers/disk/folder_watch.h"
#include "server/tiers/tier_type.h"

namespace kvloft {
namespace {

using Bays = std::vector<std::shared_ptr<DriveBay>>;

// The next drive is opened once one has stood still for this long, so hung drives do not add up.
constexpr absl::Duration kHeadStart = absl::Milliseconds(500);
constexpr absl::Duration kOpeningPoll = absl::Milliseconds(10);
constexpr absl::Duration kStopPatience = absl::Seconds(3);

// One error that has the messages of all, or OK.
absl::Status JoinErrors(const std::vector<absl::Status>& statuses) {
  absl::Status first;
  std::vector<absl::string_view> messages;
  for (const absl::Status& status : statuses) {
    first.Update(status);
    if (!status.ok()) messages.push_back(status.message());
  }
  return first.ok() ? first : absl::Status(first.code(), absl::StrJoin(messages, "; "));
}

// A drive that has only failed is no reason to end the start. Where a mistake and a fault look
// alike, it is a mistake if that holds for every drive, and none is known to have worked before.
absl::Status FindMistake(const DiskOptions& options, const Bays& bays) {
  size_t doubtful = 0;
  for (size_t i = 0; i < bays.size(); ++i) {
    absl::Status outcome = bays[i]->FirstOutcome().value_or(absl::OkStatus());
    if (absl::IsInvalidArgument(outcome) || absl::IsAlreadyExists(outcome)) return outcome;
    if (!absl::IsFailedPrecondition(outcome)) continue;
    const absl::StatusOr<std::optional<Volume>> formerly = options.former_volumes(options.paths[i]);
    const bool never_used = formerly.ok() && !formerly->has_value();
    if (never_used && ++doubtful == bays.size()) return InvalidArgument(outcome.message());
  }
  return absl::OkStatus();
}

class DiskTier final : public Tier {
 public:
  explicit DiskTier(const DiskOptions& options) : name_(options.name) {
    for (const std::string& folder : options.paths) {
      bays_.push_back(std::make_shared<DriveBay>(options, folder));
    }
    for (const auto& bay : bays_) bay->Start(bays_);
    watch_.emplace([this] {
      for (const auto& bay : bays_) bay->Tick();
    });
  }

  ~DiskTier() override {
    watch_.reset();
    for (const auto& bay : bays_) bay->Stop();
    absl::Duration patience = kStopPatience;
    for (const auto& bay : bays_) bay->AwaitStop(patience);
  }

  // One after another, since folders that share a file system also share its free space.
  absl::Status OpenDrives(const DiskOptions& options) {
    for (const auto& bay : bays_) {
      if (options.patience == absl::InfiniteDuration()) {
        bay->OpenFirst();
      } else {
        RunUnlessItHangs([bay] { bay->OpenFirst(); }, kHeadStart);
      }
      KVLOFT_RETURN_IF_ERROR(FindMistake(options, bays_));
    }
    const auto opening = [](const auto& bay) { return !bay->FirstOutcome(); };
    for (absl::Duration waited = kHeadStart;
         waited < options.patience && std::ranges::any_of(bays_, opening); waited += kOpeningPoll) {
      absl::SleepFor(kOpeningPoll);
    }
    KVLOFT_RETURN_IF_ERROR(FindMistake(options, bays_));
    for (const DriveState& drive : State().drives) {
      if (drive.in_service) continue;
      LogError(name_, ": ", drive.last_error, "; serving without this drive until it works");
    }
    return absl::OkStatus();
  }

  bool Contains(const ChunkId& id) const override { return HolderOf(id).drive != nullptr; }

  std::unique_ptr<TierPin> TryPin(const ChunkId& id) override {
    const std::shared_ptr<Drive> drive = HolderOf(id).drive;
    Pin pin = drive != nullptr ? drive->arena().TryPin(id) : Pin();
    return pin ? std::make_unique<PinHold>(std::move(pin)) : nullptr;
  }

  std::vector<std::unique_ptr<TierPin>> TryPinAll(absl::Span<const ChunkId> ids) override {
    std::vector<std::unique_ptr<TierPin>> holds(ids.size());
    ForEachInService([&](Drive& drive) {
      std::vector<Pin> pins = drive.arena().TryPinAll(ids);
      for (size_t i = 0; i < ids.size(); ++i) {
        if (pins[i]) holds[i] = std::make_unique<PinHold>(std::move(pins[i]));
      }
    });
    return holds;
  }

  void Touch(absl::Span<const ChunkId> chain, const Access& use) override {
    ForEachInService([&](Drive& drive) { drive.arena().Touch(chain, use); });
  }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) override {
    DriveBay* const bay = HolderOf(id).bay;
    if (bay != nullptr && bay->Read(id, pages, done)) return;
    replies_.Post([done = std::move(done)]() mutable { done(absl::NotFoundError("")); });
  }

  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             WriteDone done) override {
    Route(std::make_shared<PendingWrite>(
        PendingWrite{chunk, checksum, std::move(pages), std::move(done)}));
  }

  bool Isolate(const ChunkId& overdue) override {
    const auto culprit =
        std::ranges::find_if(bays_, [&](const auto& bay) { return bay->BlameFor(overdue); });
    const auto serving =
        std::ranges::count_if(bays_, [](const auto& bay) { return bay->InService() != nullptr; });
    const bool isolated = culprit != bays_.end() && (*culprit)->InService() == nullptr;
    return serving > (isolated ? 0 : 1);
  }

  void Discard(const ChunkId& id) override {
    ForEachInService([&](Drive& drive) { drive.Discard(id); });
  }

  void Observe(const Observer& observer) override {
    for (const auto& bay : bays_) bay->Observe(observer);
  }

  // The cursor joins a drive's number with that drive's own cursor.
  ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const override {
    const size_t number = cursor % bays_.size();
    if (const std::shared_ptr<Drive> drive = bays_[number]->InService()) {
      const ListCursor next = drive->arena().List(cursor / bays_.size(), ids);
      if (next) return *next * bays_.size() + number;
    }
    return number + 1 < bays_.size() ? ListCursor(number + 1) : std::nullopt;
  }

  void SetRules(std::shared_ptr<const RetentionRules> rules) override {
    for (const auto& bay : bays_) bay->SetRules(rules);
  }

  void EraseDead(EraseDone done) override {
    const auto outcome = std::make_shared<Outcome>(bays_.size(), std::move(done));
    // It counts as one more drive, so that `done` never runs on the caller's stack.
    ++outcome->left;
    for (size_t i = 0; i < bays_.size(); ++i) {
      bays_[i]->EraseDead([outcome, i](absl::Status status) {
        outcome->statuses[i] = std::move(status);
        if (--outcome->left == 0) outcome->Finish(JoinErrors(outcome->statuses));
      });
    }
    replies_.Post([outcome] {
      if (--outcome->left == 0) outcome->Finish(JoinErrors(outcome->statuses));
    });
  }

  std::vector<PlaceReport> Places() const override {
    std::vector<PlaceReport> reports;
    reports.reserve(bays_.size());
    for (const auto& bay : bays_) reports.push_back(bay->Place());
    return reports;
  }

  // The first drive that works answers for the tier. The bays deal with those that do not.
  void Probe(ProbeDone done) override {
    const auto outcome = std::make_shared<Outcome>(bays_.size(), std::move(done));
    for (size_t i = 0; i < bays_.size(); ++i) {
      bays_[i]->Probe([outcome, i](absl::Status status) {
        if (status.ok()) return outcome->Finish(status);
        outcome->statuses[i] = std::move(status);
        if (--outcome->left > 0) return;
        const auto full = std::ranges::find_if(outcome->statuses, absl::IsResourceExhausted);
        outcome->Finish(full != outcome->statuses.end() ? *full : JoinErrors(outcome->statuses));
      });
    }
  }

  TierState State() const override {
    TierState state{.name = name_, .type = "disk", .io_errors = moved_writes_};
    for (const auto& bay : bays_) bay->AddTo(state);
    const uint64_t serving = std::ranges::count(state.drives, true, &DriveState::in_service);
    state.healthy = serving > 0;
    state.window_bytes *= std::max<uint64_t>(serving, 1);
    state.window_chunks *= std::max<uint64_t>(serving, 1);
    for (const DriveState& drive : state.drives) {
      if (!drive.healthy || state.last_error.empty()) state.last_error = drive.last_error;
    }
    return state;
  }

 private:
  // What the drives have said to one call that went to all of them.
  struct Outcome {
    Outcome(size_t drives, ProbeDone done)
        : done(std::move(done)), statuses(drives), left(drives) {}
    void Finish(const absl::Status& status) {
      if (!finished.exchange(true)) std::exchange(done, nullptr)(status);
    }

    ProbeDone done;
    std::vector<absl::Status> statuses;
    std::atomic<size_t> left;
    std::atomic<bool> finished = false;
  };

  // A write goes from drive to drive until one takes it.
  struct PendingWrite {
    ChunkInfo chunk;
    uint64_t checksum;
    std::vector<Bytes> pages;
    WriteDone done;
    std::vector<const DriveBay*> failed_on;
    absl::Status error;
    bool met_loss = false;
    bool has_waited = false;
  };

  struct Holder {
    DriveBay* bay = nullptr;
    std::shared_ptr<Drive> drive;
  };

  template <typename Visit>
  void ForEachInService(Visit visit) const {
    for (const auto& bay : bays_) {
      if (const std::shared_ptr<Drive> drive = bay->InService()) visit(*drive);
    }
  }

  // One of the eligible drives, by the hash and in proportion to their sizes. Null if none is.
  template <typename Eligible>
  DriveBay* Pick(uint64_t hash, Eligible eligible) const {
    uint64_t total = 0;
    for (const auto& bay : bays_) total += eligible(*bay) ? bay->weight() : 0;
    if (total == 0) return nullptr;
    uint64_t point = hash % total;
    DriveBay* picked = nullptr;
    for (const auto& bay : bays_) {
      if (!eligible(*bay)) continue;
      picked = bay.get();
      const uint64_t weight = bay->weight();
      if (point < weight) break;
      point -= weight;
    }
    return picked;
  }

  // Where a chunk is written while that drive works.
  DriveBay* Home(const ChunkId& id) const {
    if (bays_.size() == 1) return bays_.front().get();
    return Pick(StableHash(id), [](const DriveBay&) { return true; });
  }

  // Where a chunk lies. That is its home, and no other drive's lock is taken, unless the set of
  // drives has changed since or its home was out of service.
  Holder HolderOf(const ChunkId& id) const {
    const auto ask = [&id](DriveBay& bay) {
      std::shared_ptr<Drive> drive = bay.InService();
      const bool holds = drive != nullptr && drive->arena().Contains(id);
      return holds ? Holder{&bay, std::move(drive)} : Holder{};
    };
    DriveBay* const home = Home(id);
    Holder holder = home != nullptr ? ask(*home) : Holder{};
    for (size_t i = 0; holder.bay == nullptr && i < bays_.size(); ++i) {
      if (bays_[i].get() != home) holder = ask(*bays_[i]);
    }
    return holder;
  }

  // The chunks of a drive that takes no writes are spread over those that do. A full drive is tried
  // only when there is no other, since the table may have a free slot.
  DriveBay* ChooseBay(const PendingWrite& write) const {
    const auto usable = [&write](const DriveBay& bay) {
      return bay.InService() != nullptr && std::ranges::count(write.failed_on, &bay) == 0;
    };
    const auto roomy = [&usable](const DriveBay& bay) { return bay.has_room() && usable(bay); };
    if (DriveBay* home = Home(write.chunk.id); home != nullptr && roomy(*home)) return home;
    const uint64_t other_hash = std::rotr(StableHash(write.chunk.id) * 0x9E3779B97F4A7C15U, 32);
    DriveBay* const bay = Pick(other_hash, roomy);
    return bay != nullptr || !write.error.ok() ? bay : Pick(other_hash, usable);
  }

  void Route(const std::shared_ptr<PendingWrite>& write) {
    if (Send(write)) return;
    if (!std::exchange(write->has_waited, true)) {
      for (const auto& bay : bays_) {
        if (bay->AfterRenewal([this, write] { Route(write); })) return;
      }
      if (Send(write)) return;  // The renewal may have ended just now.
    }
    if (write->error.ok()) write->error = absl::UnavailableError(State().last_error);
    replies_.Post([write] { std::exchange(write->done, nullptr)(write->error); });
  }

  // False if no drive is left to try.
  bool Send(const std::shared_ptr<PendingWrite>& write) {
    while (DriveBay* const bay = ChooseBay(*write)) {
      WriteDone done = [this, write, bay](absl::StatusOr<std::unique_ptr<TierPin>> hold) {
        if (!Drive::IsFault(hold.status())) {
          if (!write->failed_on.empty()) ++moved_writes_;
          return std::exchange(write->done, nullptr)(std::move(hold));
        }
        write->error = hold.status();
        // A drive that has lost its files gets a second chance, with its new ones.
        if (!Drive::IsLoss(hold.status()) || std::exchange(write->met_loss, true)) {
          write->failed_on.push_back(bay);
        }
        Route(write);
      };
      if (bay->Write(write->chunk, write->checksum, write->pages, done)) return true;
    }
    return false;
  }

  const std::string name_;
  Bays bays_;  // Never changed after the constructor.
  // Writes that failed on one drive and went to another, so that the cache saw no error.
  std::atomic<uint64_t> moved_writes_ = 0;
  ThreadPool replies_{"kvloft-reply", 1};  // For the calls that reach no drive.
  std::optional<FolderWatch> watch_;
};

absl::StatusOr<std::unique_ptr<Tier>> OpenFromConfig(const TierConfig& config) {
  DiskOptions options{.name = config.name,
                      .paths = config.Texts("path"),
                      .size_bytes = config.size_bytes,
                      .read_only = config.read_only,
                      .policy = config.policy,
                      .checkers = ChecksumThreadsPerDevice(),
                      .sockets = ThisMachine(),
                      .former_volumes = config.former_volumes,
                      .timeout = config.timeout,
                      .patience = absl::Seconds(3)};
  if (config.Text("io") == "uring") options.io = IoEngine::kUring;
  if (config.Text("io") == "threads") options.io = IoEngine::kThreads;
  return OpenDiskTier(options);
}

absl::Status InspectDrives(const TierConfig& config, Inspection& inspection) {
  absl::Status status;
  for (const std::string& folder : config.Texts("path")) {
    status.Update(InspectArena(folder, inspection));
  }
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options) {
  if (options.paths.empty()) return InvalidArgument("it has no path; add path=FOLDER");
  if (!options.read_only && options.size_bytes &&
      *options.size_bytes / options.paths.size() < kPageBytes) {
    return InvalidArgument("size is ", FormatSize(*options.size_bytes),
                           ", less than the smallest chunk; give it a unit, such as 500GiB");
  }
  auto tier = std::make_unique<DiskTier>(options);
  KVLOFT_RETURN_IF_ERROR(tier->OpenDrives(options));
  return tier;
}

TierType DiskType() {
  return {
      .name = "disk",
      .summary = "local drives, for this daemon alone",
      .keys = {{.name = "path",
                .kind = TierKey::Kind::kFolder,
                .value = "FOLDER",
                .meaning = "A folder on a local drive; repeat it for several drives",
                .repeats = true,
                .if_missing = "name a folder on a local drive"},
               {.name = "io",
                .kind = TierKey::Kind::kChoice,
                .value = "auto|uring|threads",
                .meaning = "auto is io_uring where the kernel allows it (default: auto)"}},
      .size_meaning = "Of all its drives together (default: 80% of their free space)",
      .timeout = absl::Seconds(3),
      .open = OpenFromConfig,
      .inspect = InspectDrives,
      .recognise = ArenaFiles::LieIn,
      .check_folder = ArenaFiles::CheckContents,
  };
}

}  // namespace kvloft
