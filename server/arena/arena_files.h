// An arena's folder, locked against other daemons, with its two files open.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace kvloft {

struct ArenaFiles {
  // Creates what is missing. InvalidArgument if the path cannot be used, AlreadyExists if a live
  // process has the lock.
  static absl::StatusOr<ArenaFiles> Open(const std::string& folder);

  // The space that the files take now, and the most that their file system has for them.
  uint64_t HeldBytes() const;
  absl::StatusOr<uint64_t> RoomBytes() const;

  std::string folder;
  std::string data_path;
  std::string table_path;
  UniqueFd lock;
  UniqueFd data;
  UniqueFd table;
};

}  // namespace kvloft
