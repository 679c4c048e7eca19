// The copy of the access log in the folder of the pool or of one drive. Every call waits for
// storage. Not thread-safe.
//
// It uses no mapping, so a full file system is an error and not a signal. It never creates the
// file, because the path may have come to lead beneath a mount point, and a folder that is being
// deleted must not gain files. Nor does it sync: after a power loss the log is only less recent.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/unique_fd.h"
#include "server/cache/access_log/access_log.h"

namespace kvloft {

class LogFile {
 public:
  // Returns up to `max_bytes` of the folder's file, or nothing if it cannot be read.
  static std::string Read(const std::string& folder, uint64_t max_bytes);

  // The segments take at most a 400th of the folder's data file, and `slack_bytes`.
  LogFile(std::string folder, uint64_t slack_bytes)
      : folder_(std::move(folder)), slack_bytes_(slack_bytes) {}

  // Writes what the file lacks of the log, or of its latest segments if not all fit. Returns
  // ResourceExhausted if that is because the file system has no room to spare. The first call
  // replaces all that the file holds, and later ones leave the path alone if it leads to another.
  absl::Status Update(const AccessLog& log);
  // Gives up the descriptor until the next update.
  void Close() { file_ = {}; }

 private:
  struct Room {
    uint64_t held_bytes = 0;
    uint64_t allowed_bytes = 0;
    uint64_t spare_bytes = UINT64_MAX;  // On the file system, with those that are held.
  };

  absl::Status Open();
  Room MeasureRoom() const;
  absl::Status WriteHeader(const LogHeader& header);
  absl::Status WriteSlots(const AccessLog& log, const std::vector<bool>& wanted, bool may_grow);

  std::string folder_;
  uint64_t slack_bytes_;
  UniqueFd file_;
  std::optional<std::pair<dev_t, ino_t>> identity_;
  // What the file holds. Both are empty if that is not known.
  std::string header_;
  std::vector<AccessLog::Cursor> cursors_;
};

}  // namespace kvloft
