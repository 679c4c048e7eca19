#include "common/scratch_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "common/status.h"

namespace kvloft {

std::string NearestExisting(const std::string& folder) {
  std::error_code error;
  std::filesystem::path path = std::filesystem::absolute(folder, error);
  while (path.has_relative_path() && !std::filesystem::exists(path, error) && !error) {
    path = path.parent_path();
  }
  return path.string();
}

absl::StatusOr<UniqueFd> OpenScratchFile(const std::string& folder) {
  const std::string existing = NearestExisting(folder);
  UniqueFd file(open(existing.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (file.valid()) return file;
  // NFS and CephFS have no O_TMPFILE.
  std::string path = existing + "/.kvloft-scratch-XXXXXX";
  file = UniqueFd(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) return ErrnoError("cannot create a file in ", existing);
  unlink(path.c_str());
  return file;
}

absl::Status BypassPageCache(int fd) {
  if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_DIRECT) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError("the file system has no O_DIRECT");
}

}  // namespace kvloft
