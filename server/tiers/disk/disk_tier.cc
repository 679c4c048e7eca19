#include "server/tiers/disk/disk_tier.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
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

// Drives open one after another, but the next starts once the current one has made no progress for
// this long. Several hung drives therefore do not delay the start by a full wait each.
constexpr absl::Duration kHeadStart = absl::Milliseconds(500);
constexpr absl::Duration kOpeningPoll = absl::Milliseconds(10);

// Returns OK, or the first error's code with the messages of all errors.
absl::Status JoinErrors(const std::vector<absl::Status>& statuses) {
  absl::Status first;
  std::vector<absl::string_view> messages;
  for (const absl::Status& status : statuses) {
    first.Update(status);
    if (!status.ok()) messages.push_back(status.message());
  }
  return first.ok() ? first : absl::Status(first.code(), absl::StrJoin(messages, "; "));
}

// Returns the mistake in the settings that should end the start, if there is one. A failing drive
// is not a mistake. An unusable path may be either, so it counts as a mistake only if every path is
// unusable and no earlier run has used any of them.
absl::Status FindMistake(const DiskOptions& options, const Bays& bays) {
  size_t unusable = 0;
  for (size_t i = 0; i < bays.size(); ++i) {
    absl::Status outcome = bays[i]->FirstOutcome().value_or(absl::OkStatus());
    if (absl::IsInvalidArgument(outcome) || absl::IsAlreadyExists(outcome)) return outcome;
    if (!absl::IsFailedPrecondition(outcome)) continue;
    const absl::StatusOr<std::optional<Volume>> formerly = options.former_volumes(options.paths[i]);
    const bool never_used = formerly.ok() && !formerly->has_value();
    if (never_used && ++unusable == bays.size()) return InvalidArgument(outcome.message());
  }
  return absl::OkStatus();
}

class DiskTier final : public Tier {
 public:
  explicit DiskTier(const DiskOptions& options)
      : name_(options.name), stop_timeout_(options.stop_timeout) {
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
    absl::Duration time_left = stop_timeout_;
    for (const auto& bay : bays_) bay->AwaitStop(time_left);
  }

  // Opens the drives in turn, because folders on one file system compete for its free space.
  absl::Status OpenDrives(const DiskOptions& options) {
    for (const auto& bay : bays_) {
      if (options.open_timeout == absl::InfiniteDuration()) {
        bay->OpenFirst();
      } else {
        RunUnlessItHangs([bay] { bay->OpenFirst(); }, kHeadStart);
      }
      KVLOFT_RETURN_IF_ERROR(FindMistake(options, bays_));
    }
    const auto opening = [](const auto& bay) { return !bay->FirstOutcome(); };
    for (absl::Duration waited = kHeadStart;
         waited < options.open_timeout && std::ranges::any_of(bays_, opening);
         waited += kOpeningPoll) {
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
    std::vector<std::unique_ptr<TierPin>> pinned(ids.size());
    ForEachInService([&](Drive& drive) {
      std::vector<Pin> pins = drive.arena().TryPinAll(ids);
      for (size_t i = 0; i < ids.size(); ++i) {
        if (pins[i]) pinned[i] = std::make_unique<PinHold>(std::move(pins[i]));
      }
    });
    return pinned;
  }

  void Touch(absl::Span<const ChunkId> chain, const Access& use) override {
    ForEachInService([&](Drive& drive) { drive.arena().Touch(chain, use); });
  }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) override {
    DriveBay* const bay = HolderOf(id).bay;
    if (bay != nullptr && bay->Read(id, pages, done)) return;
    replies_.Post([done = std::move(done)]() mutable { done(absl::NotFoundError("")); });
  }

  void Write(const ChunkInfo& chunk, std::shared_ptr<WriteSource> source, WriteDone done) override {
    Route(std::make_shared<PendingWrite>(PendingWrite{chunk, std::move(source), std::move(done)}));
  }

  bool Isolate(const ChunkId& overdue) override {
    const auto culprit =
        std::ranges::find_if(bays_, [&](const auto& bay) { return bay->BlameFor(overdue); });
    const auto serving =
        std::ranges::count_if(bays_, [](const auto& bay) { return bay->InService() != nullptr; });
    const bool isolated = culprit != bays_.end() && (*culprit)->InService() == nullptr;
    return serving > (isolated ? 0 : 1);
  }

  // Chunks are spread over the drives by capacity, so evictions begin when the fullest is full.
  uint64_t RoomBytes(NameTag tenant) const override {
    double capacity_bytes = 0;
    double least_share = 1;
    for (const auto& bay : bays_) {
      const std::shared_ptr<Drive> drive = bay->InService();
      if (drive == nullptr || !bay->has_room() || drive->arena().capacity_bytes() == 0) continue;
      const auto drive_bytes = static_cast<double>(drive->arena().capacity_bytes());
      const auto room_bytes = static_cast<double>(drive->arena().RoomBytes(tenant));
      least_share = std::min(least_share, room_bytes / drive_bytes);
      capacity_bytes += drive_bytes;
    }
    return std::llround(least_share * capacity_bytes);
  }

  void Discard(const ChunkId& id) override {
    ForEachInService([&](Drive& drive) { drive.Discard(id); });
  }

  void Observe(const Observer& observer) override {
    for (const auto& bay : bays_) bay->Observe(observer);
  }

  // The cursor encodes a drive's number and that drive's own cursor.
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
    const auto fan_out = std::make_shared<FanOut>(bays_.size(), std::move(done));
    // The task posted below counts as one more answer, so `done` never runs on the caller's stack.
    ++fan_out->left;
    for (size_t i = 0; i < bays_.size(); ++i) {
      bays_[i]->EraseDead([fan_out, i](absl::Status status) {
        fan_out->statuses[i] = std::move(status);
        if (--fan_out->left == 0) fan_out->Finish(JoinErrors(fan_out->statuses));
      });
    }
    replies_.Post([fan_out] {
      if (--fan_out->left == 0) fan_out->Finish(JoinErrors(fan_out->statuses));
    });
  }

  std::vector<PlaceReport> Places() const override {
    std::vector<PlaceReport> reports;
    reports.reserve(bays_.size());
    for (const auto& bay : bays_) reports.push_back(bay->Place());
    return reports;
  }

  // The probe succeeds as soon as one drive passes it. Each bay handles its own drive's failure.
  void Probe(ProbeDone done) override {
    const auto fan_out = std::make_shared<FanOut>(bays_.size(), std::move(done));
    for (size_t i = 0; i < bays_.size(); ++i) {
      bays_[i]->Probe([fan_out, i](absl::Status status) {
        if (status.ok()) return fan_out->Finish(status);
        fan_out->statuses[i] = std::move(status);
        if (--fan_out->left > 0) return;
        const auto full = std::ranges::find_if(fan_out->statuses, absl::IsResourceExhausted);
        fan_out->Finish(full != fan_out->statuses.end() ? *full : JoinErrors(fan_out->statuses));
      });
    }
  }

  TierState State() const override {
    TierState state{
        .name = name_, .type = "disk", .traits = kDiskTierTraits, .io_errors = moved_writes_};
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
  // Collects the answers to a call that was sent to every drive. `done` runs at most once.
  struct FanOut {
    FanOut(size_t drives, ProbeDone done) : done(std::move(done)), statuses(drives), left(drives) {}
    void Finish(const absl::Status& status) {
      if (!finished.exchange(true)) std::exchange(done, nullptr)(status);
    }

    ProbeDone done;
    std::vector<absl::Status> statuses;
    std::atomic<size_t> left;
    std::atomic<bool> finished = false;
  };

  // A write that fails on one drive is retried on the others, until one takes it.
  struct PendingWrite {
    ChunkInfo chunk;
    std::shared_ptr<WriteSource> source;
    WriteDone done;
    std::vector<const DriveBay*> failed_on;
    absl::Status error;
    bool saw_lost_files = false;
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

  // Maps the hash to one of the eligible drives, weighted by capacity. Returns null if none is
  // eligible.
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

  // Returns the chunk's home: the drive that it is written to unless that drive fails or is full.
  DriveBay* Home(const ChunkId& id) const {
    if (bays_.size() == 1) return bays_.front().get();
    return Pick(StableHash(id), [](const DriveBay&) { return true; });
  }

  // Finds the drive that has the chunk. The home is asked first, so a hit usually takes no other
  // drive's lock. A chunk lies elsewhere if its home could not take it, or if the set of drives has
  // changed.
  Holder HolderOf(const ChunkId& id) const {
    const auto ask = [&id](DriveBay& bay) {
      std::shared_ptr<Drive> drive = bay.InService();
      const bool found = drive != nullptr && drive->arena().Contains(id);
      return found ? Holder{&bay, std::move(drive)} : Holder{};
    };
    DriveBay* const home = Home(id);
    Holder holder = home != nullptr ? ask(*home) : Holder{};
    for (size_t i = 0; holder.bay == nullptr && i < bays_.size(); ++i) {
      if (bays_[i].get() != home) holder = ask(*bays_[i]);
    }
    return holder;
  }

  // Chooses the chunk's home if that takes writes, and otherwise another drive by a second hash. A
  // drive whose file system is full is the last resort, since its table may still have a free slot.
  DriveBay* ChooseBay(const PendingWrite& write) const {
    const auto usable = [&write](const DriveBay& bay) {
      return bay.InService() != nullptr && std::ranges::count(write.failed_on, &bay) == 0;
    };
    const auto writable = [&usable](const DriveBay& bay) { return bay.has_room() && usable(bay); };
    if (DriveBay* home = Home(write.chunk.id); home != nullptr && writable(*home)) return home;
    const uint64_t other_hash = std::rotr(StableHash(write.chunk.id) * 0x9E3779B97F4A7C15U, 32);
    DriveBay* const bay = Pick(other_hash, writable);
    return bay != nullptr || !write.error.ok() ? bay : Pick(other_hash, usable);
  }

  // Sends the write to a drive, or fails it. If no drive is left but one is replacing its deleted
  // files, the write waits for that once.
  void Route(const std::shared_ptr<PendingWrite>& write) {
    if (Send(write)) return;
    if (!std::exchange(write->has_waited, true)) {
      for (const auto& bay : bays_) {
        if (bay->AfterRenewal([this, write] { Route(write); })) return;
      }
      if (Send(write)) return;  // The new files may have become ready just now.
    }
    if (write->error.ok()) write->error = absl::UnavailableError(State().last_error);
    replies_.Post([write] { std::exchange(write->done, nullptr)(write->error); });
  }

  // Returns false if no drive is left to try.
  bool Send(const std::shared_ptr<PendingWrite>& write) {
    while (DriveBay* const bay = ChooseBay(*write)) {
      WriteDone done = [this, write, bay](absl::StatusOr<std::unique_ptr<TierPin>> pin) {
        if (!Drive::IsFault(pin.status())) {
          if (!write->failed_on.empty()) ++moved_writes_;
          return std::exchange(write->done, nullptr)(std::move(pin));
        }
        write->error = pin.status();
        // A drive that has lost its files gets a second chance, with its new ones.
        if (!Drive::IsLoss(pin.status()) || std::exchange(write->saw_lost_files, true)) {
          write->failed_on.push_back(bay);
        }
        Route(write);
      };
      if (bay->Write(write->chunk, write->source, done)) return true;
    }
    return false;
  }

  const std::string name_;
  const absl::Duration stop_timeout_;
  Bays bays_;  // Never changed after the constructor.
  // Writes that failed on one drive and went to another, so that the cache saw no error.
  std::atomic<uint64_t> moved_writes_ = 0;
  ThreadPool replies_{"kvloft-reply", 1};  // Runs the callbacks of calls that reach no drive.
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
                      .open_timeout = absl::Seconds(3),
                      .stop_timeout = absl::Seconds(3)};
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
      .traits = kDiskTierTraits,
      .size_meaning = "Of all its drives together (default: 80% of their free space)",
      .timeout = absl::Seconds(3),
      .open = OpenFromConfig,
      .inspect = InspectDrives,
      .recognise = ArenaFiles::LieIn,
      .check_folder = ArenaFiles::CheckContents,
  };
}

}  // namespace kvloft
