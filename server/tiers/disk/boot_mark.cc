#include "server/tiers/disk/boot_mark.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <string>
#include <tuple>

#include "common/status.h"
#include "common/unique_fd.h"

namespace kvloft {
namespace {

constexpr absl::string_view kClosedMark = "closed\n";

// Returns an empty string if the file cannot be read.
std::string ReadShortFile(int folder, const char* name) {
  const UniqueFd file(openat(folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  std::array<char, 64> text{};
  const ssize_t size_bytes = read(file.get(), text.data(), text.size());
  return size_bytes > 0 ? std::string(text.data(), size_bytes) : "";
}

std::string BootId() { return ReadShortFile(AT_FDCWD, "/proc/sys/kernel/random/boot_id"); }

void WriteMark(const ArenaFiles& files, absl::string_view text) {
  if (files.Gone()) return;
  const UniqueFd file(openat(files.lock.get(), kBootMarkName,
                             O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
  std::ignore = write(file.get(), text.data(), text.size());
}

}  // namespace

absl::StatusOr<bool> TakeBootMark(const ArenaFiles& files) {
  const std::string mark = ReadShortFile(files.lock.get(), kBootMarkName);
  if (unlinkat(files.lock.get(), kBootMarkName, 0) != 0) {
    if (errno == ENOENT) return false;
    return ErrnoError("cannot remove ", files.folder, "/", kBootMarkName);
  }
  // A power loss may undo the removal. That is harmless for a boot id, which is then out of date,
  // but the removal of a "closed" mark must be synced.
  if (mark != kClosedMark) return !mark.empty() && mark == BootId();
  if (fsync(files.lock.get()) != 0) return ErrnoError("cannot sync ", files.folder);
  return true;
}

void MarkOpen(const ArenaFiles& files) { WriteMark(files, BootId()); }

void SyncAndMarkClosed(const ArenaFiles& files) {
  if (fdatasync(files.data.get()) == 0 && fdatasync(files.table.get()) == 0) {
    WriteMark(files, kClosedMark);
  }
}

}  // namespace kvloft
