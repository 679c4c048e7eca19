#include "server/tiers/disk/disk_tier.h"

#include <algorithm>
#include <atomic>
#include <functional>

#include "common/file_io.h"
#include "common/status.h"
#include "server/numa/binding.h"
#include "server/numa/drive_node.h"
#include "server/tiers/disk/drive.h"

namespace kvloft {
namespace {

constexpr uint64_t kDefaultSharePercent = 80;

absl::StatusOr<uint64_t> ChooseSize(const DiskOptions& options, const ArenaFiles& files) {
  if (options.read_only) {
    KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(files.data.get()));
    return std::max(size_bytes, kPageBytes);
  }
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t room_bytes, files.RoomBytes());
  if (options.size_bytes) {
    const uint64_t share_bytes = *options.size_bytes / options.paths.size();
    if (share_bytes < kPageBytes) {
      return InvalidArgument("size is ", FormatSize(*options.size_bytes),
                             ", less than the smallest chunk; give it a unit, such as 500GiB");
    }
    if (share_bytes > room_bytes) {
      return InvalidArgument(files.folder, " has ", FormatSize(room_bytes), " free but ",
                             options.paths.size() > 1 ? "its share of size is " : "size is ",
                             FormatSize(share_bytes), "; lower size");
    }
    return share_bytes;
  }
  if (room_bytes == UINT64_MAX) {
    return InvalidArgument("the file system of ", files.folder, " reports no size; set size");
  }
  // Free space wavers from one start to the next, and shrinking would move chunks.
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t former_bytes, FileSize(files.data.get()));
  const uint64_t size_bytes = std::max(room_bytes / 100 * kDefaultSharePercent,
                                       former_bytes <= room_bytes ? former_bytes : 0);
  if (size_bytes < kPageBytes) return InvalidArgument(files.folder, " is full; free some space");
  return size_bytes;
}

absl::StatusOr<std::unique_ptr<Drive>> OpenDrive(const DiskOptions& options,
                                                 const std::string& folder) {
  using enum ArenaFiles::Access;
  absl::StatusOr<ArenaFiles> files = ArenaFiles::Open(folder, options.read_only ? kRead : kWrite);
  if (absl::IsDataLoss(files.status())) {
    return InvalidArgument(folder, ": ", files.status().message(),
                           "; remove read-only or the tier");
  }
  KVLOFT_RETURN_IF_ERROR(files.status());
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, ChooseSize(options, *files));
  const int node = options.sockets.all().size() > 1 ? NodeOfFile(files->data_path) : kUnknownNode;
  const OnCpus near(options.sockets.CpusNear(node));
  Drive::NewDevice new_device = [options, path = files->data_path] {
    auto device = OpenDevice(path, options.io, options.read_only);
    if (device.ok() && options.wrap_device) device = options.wrap_device(*std::move(device));
    return device;
  };
  KVLOFT_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, new_device());
  const uint64_t pages = size_bytes / kPageBytes;
  KVLOFT_ASSIGN_OR_RETURN(Recovered recovered, Recover(*files, pages));
  if (!options.read_only) {
    const absl::Status status = ReserveSpace(files->data.get(), 0, pages * kPageBytes);
    if (!status.ok()) {
      return InvalidArgument(files->data_path, ": ", status.message(), "; lower size");
    }
  }
  return std::make_unique<Drive>(*std::move(files), pages, std::move(recovered), options.policy,
                                 std::move(device), std::move(new_device), options.checkers);
}

class DiskTier final : public Tier {
 public:
  DiskTier(std::string name, std::vector<std::unique_ptr<Drive>> drives)
      : name_(std::move(name)), drives_(std::move(drives)) {
    for (const auto& drive : drives_) {
      capacity_bytes_ += drive->arena().capacity_bytes();
    }
  }

  bool Contains(const ChunkId& id) const override { return Holder(id).arena().Contains(id); }

  std::unique_ptr<Hold> Keep(const ChunkId& id) override {
    Pin pin = Holder(id).arena().Keep(id);
    return pin ? std::make_unique<PinHold>(std::move(pin)) : nullptr;
  }

  std::vector<std::unique_ptr<Hold>> KeepAll(absl::Span<const ChunkId> ids) override {
    std::vector<std::unique_ptr<Hold>> holds(ids.size());
    for (const auto& drive : drives_) {
      std::vector<Pin> pins = drive->arena().KeepAll(ids);
      for (size_t i = 0; i < ids.size(); ++i) {
        if (pins[i]) holds[i] = std::make_unique<PinHold>(std::move(pins[i]));
      }
    }
    return holds;
  }

  void Touch(absl::Span<const ChunkId> chain, const Use& use) override {
    for (const auto& drive : drives_) drive->arena().Touch(chain, use);
  }

  void Read(const ChunkId& id, absl::Span<const Bytes> pages, ReadDone done) override {
    Holder(id).Read(id, pages, std::move(done));
  }

  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             WriteDone done) override {
    Home(chunk.id).Write(chunk, checksum, std::move(pages), std::move(done));
  }

  void Discard(const ChunkId& id) override {
    Arena& arena = Holder(id).arena();
    if (const Pin pin = arena.Find(id)) arena.Erase(pin);
  }

  void Observe(const Observer& observer) override {
    for (const auto& drive : drives_) drive->arena().Observe(observer);
  }

  // The cursor joins a drive's number with that drive's own cursor.
  ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const override {
    const size_t drive = cursor % drives_.size();
    const ListCursor next = drives_[drive]->arena().List(cursor / drives_.size(), ids);
    if (next) return *next * drives_.size() + drive;
    return drive + 1 < drives_.size() ? ListCursor(drive + 1) : std::nullopt;
  }

  void SetRules(std::shared_ptr<const Rules> rules) override {
    for (const auto& drive : drives_) drive->arena().SetRules(*rules);
  }

  void Scrub(ScrubDone done) override { OnEveryDrive(&Drive::Scrub, std::move(done)); }

  std::vector<PlaceReport> Places() const override {
    std::vector<PlaceReport> reports;
    for (const auto& drive : drives_) reports.push_back(drive->Place());
    return reports;
  }

  void Probe(ProbeDone done) override { OnEveryDrive(&Drive::Probe, std::move(done)); }

  TierState State() const override {
    TierState state{.name = name_, .type = "disk"};
    state.window_bytes *= drives_.size();
    state.window_chunks *= drives_.size();
    for (const auto& drive : drives_) drive->AddTo(state);
    return state;
  }

 private:
  // `done` gets the first error, once all have ended.
  void OnEveryDrive(void (Drive::*call)(ProbeDone), ProbeDone done) {
    struct Outcome {
      ProbeDone done;
      std::vector<absl::Status> statuses;
      std::atomic<size_t> left;
    };
    const auto outcome = std::make_shared<Outcome>();
    outcome->done = std::move(done);
    outcome->statuses.resize(drives_.size());
    outcome->left = drives_.size();
    for (size_t i = 0; i < drives_.size(); ++i) {
      std::invoke(call, *drives_[i], [outcome, i](absl::Status status) {
        outcome->statuses[i] = std::move(status);
        if (--outcome->left > 0) return;
        absl::Status first_error;
        for (const absl::Status& each : outcome->statuses) first_error.Update(each);
        outcome->done(first_error);
      });
    }
  }

  // Where a chunk is written: by its id, in proportion to the drives' sizes.
  Drive& Home(const ChunkId& id) const {
    uint64_t point = StableHash(id) % capacity_bytes_;
    auto drive = drives_.begin();
    for (; point >= (*drive)->arena().capacity_bytes(); ++drive) {
      point -= (*drive)->arena().capacity_bytes();
    }
    return **drive;
  }

  // Where a chunk lies. That is its home, and no other drive's lock is taken, unless the set of
  // drives has changed since.
  Drive& Holder(const ChunkId& id) const {
    if (drives_.size() == 1) return *drives_.front();
    Drive& home = Home(id);
    if (home.arena().Contains(id)) return home;
    const auto found =
        std::ranges::find_if(drives_, [&](auto& drive) { return drive->arena().Contains(id); });
    return found != drives_.end() ? **found : home;
  }

  const std::string name_;
  const std::vector<std::unique_ptr<Drive>> drives_;
  uint64_t capacity_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> OpenDiskTier(const DiskOptions& options) {
  if (options.paths.empty()) return InvalidArgument("it has no path; add path=FOLDER");
  std::vector<std::unique_ptr<Drive>> drives;
  for (const std::string& folder : options.paths) {
    KVLOFT_ASSIGN_OR_RETURN(drives.emplace_back(), OpenDrive(options, folder));
  }
  return std::make_unique<DiskTier>(options.name, std::move(drives));
}

}  // namespace kvloft
