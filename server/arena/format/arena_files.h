// An arena's folder, locked against other daemons, with its two files open.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"
#include "server/core/volume.h"

namespace kvloft {

struct ArenaFiles {
  enum class Access : uint8_t {
    kWrite,  // Creates what is missing.
    kRead,   // Shares the folder with other readers.
    kLook,   // Reads, and takes no lock.
  };

  // InvalidArgument if the path cannot be used, or holds another format version or only files that
  // are not ours; all is then left as it was. AlreadyExists if a live process has the lock.
  // DataLoss if one of the two files is missing, and is not to be created. Unavailable if the
  // folder's volume, which is `expected` or one that /etc/fstab names, is not mounted. Nothing is
  // created beneath its mount point, even if it is unmounted during the call.
  static absl::StatusOr<ArenaFiles> Open(const std::string& folder, Access access = Access::kWrite,
                                         const std::optional<Volume>& expected = std::nullopt);
  // The errno with which the path turned out unusable, or 0 for any other error of Open.
  static int ErrnoOf(const absl::Status& error);
  // What Open would say of the folder's contents. It changes nothing, and takes no lock.
  static absl::Status CheckContents(const std::string& folder);
  // Whether the folder has one of the two files.
  static bool LieIn(const std::string& folder);

  // Whether either path has ceased to lead to the open file.
  bool Gone() const;
  // Puts new, empty files at the paths, under the same descriptors. It refuses what Open does, and
  // the bare mount point of the volume that it was opened on.
  absl::Status Renew() const;
  // For kLook: whether a daemon may be writing.
  bool InUse() const;

  // The space that the files take now, and the most that their file system has for them.
  uint64_t HeldBytes() const;
  absl::StatusOr<uint64_t> RoomBytes() const;

  bool read_only = false;
  std::string folder;
  std::string data_path;
  std::string table_path;
  UniqueFd lock;  // The folder itself. Files are created through it, and never by their paths.
  UniqueFd data;
  UniqueFd table;
  Volume volume;  // Where the folder lay when it was opened. It is not set for kLook.
};

}  // namespace kvloft
