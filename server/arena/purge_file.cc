#include "server/arena/purge_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "common/file_io.h"
#include "common/status.h"

namespace kvloft {
namespace {

std::string PathOf(const ArenaFiles& files) {
  return absl::StrCat(files.folder, "/", kPurgeFileName);
}

Bytes BytesIn(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

}  // namespace

absl::StatusOr<PurgeLedger> ReadPurges(const ArenaFiles& files) {
  const std::string path = PathOf(files);
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (!file.valid()) {
    if (errno == ENOENT) return PurgeLedger();
    return ErrnoError("cannot open ", path);
  }
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(file.get()));
  std::string stored(std::min<uint64_t>(size_bytes, PurgeLedger::kMaxStoredBytes), '\0');
  KVLOFT_RETURN_IF_ERROR(WithContext(path, ReadAt(file.get(), 0, BytesIn(stored))));
  return PurgeLedger::Parse(stored);
}

absl::Status WritePurges(const ArenaFiles& files, const PurgeLedger& purges) {
  // The path may lead to somebody else's ledger now, or to none that a restart would read.
  if (files.Gone()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the files in ", files.folder, " were removed, replaced or unmounted"));
  }
  const std::string path = PathOf(files);
  const std::string draft = path + ".new";
  const UniqueFd file(
      open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError("cannot create ", draft);
  std::string stored = purges.Serialize();
  KVLOFT_RETURN_IF_ERROR(WithContext(draft, WriteAt(file.get(), 0, BytesIn(stored))));
  if (fsync(file.get()) != 0) return ErrnoError("cannot sync ", draft);
  if (std::rename(draft.c_str(), path.c_str()) != 0) return ErrnoError("cannot replace ", path);
  if (fsync(files.lock.get()) != 0) return ErrnoError("cannot sync ", files.folder);
  return absl::OkStatus();
}

}  // namespace kvloft
