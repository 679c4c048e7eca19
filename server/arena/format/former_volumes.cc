#include "server/arena/format/former_volumes.h"

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>

#include "absl/strings/str_cat.h"
#include "common/hang_watch.h"
#include "server/arena/format/purge_file.h"

namespace kvloft {
namespace {

constexpr absl::Duration kRecallWait = absl::Milliseconds(500);

// The read of one folder's list of places. Only the reading thread touches `stored` until `ended`.
struct ListRead {
  std::string folder;
  std::optional<StoredPlaces> stored;
  std::atomic<bool> ended = false;
};

using ListReads = std::vector<std::shared_ptr<ListRead>>;

// A bare mount point looks like this, and so does a new drive.
bool IsMissingOrEmpty(const std::string& folder) {
  std::error_code error;
  return std::filesystem::is_empty(folder, error) || error == std::errc::no_such_file_or_directory;
}

absl::StatusOr<std::optional<Volume>> FindFormerVolume(const ListReads& reads,
                                                       const std::string& folder) {
  const ListRead* unended = nullptr;
  std::map<PlaceId, const Place*> latest;
  for (const std::shared_ptr<ListRead>& read : reads) {
    if (!read->ended) {
      unended = read.get();
    } else if (read->stored) {
      for (const Place& place : read->stored->list.places()) {
        const Place*& known = latest[place.id];
        if (known == nullptr || place.revision >= known->revision) known = &place;
      }
    }
  }
  bool retired = false;
  const Place* newest = nullptr;
  for (const auto& [id, place] : latest) {
    if (place->location != folder) continue;
    retired = retired || place->retired;
    if (place->retired || !place->volume) continue;
    if (newest == nullptr || place->revision >= newest->revision) newest = place;
  }
  if (newest != nullptr) return newest->volume;
  if (unended == nullptr || retired || !IsMissingOrEmpty(folder)) return std::optional<Volume>();
  return absl::UnavailableError(absl::StrCat(
      folder, " may belong on a missing volume, and ", unended->folder,
      ", which would know, has not answered; wait, or restart without the drive that hangs"));
}

}  // namespace

FormerVolumes RecallVolumes(const std::vector<std::string>& folders) {
  ListReads reads;
  for (const std::string& folder : folders) {
    const auto read = reads.emplace_back(std::make_shared<ListRead>());
    read->folder = folder;
    RunUnlessItHangs(
        [read] {
          read->stored = ReadPlaces(read->folder).value_or(std::nullopt);
          read->ended = true;
        },
        kRecallWait);
  }
  return [reads](const std::string& folder) { return FindFormerVolume(reads, folder); };
}

}  // namespace kvloft
