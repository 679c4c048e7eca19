#include "server/arena/format/purge_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "common/file_io.h"
#include "common/status.h"

namespace kvloft {
namespace {

Bytes BytesIn(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

// Returns nothing if there is no such file.
absl::StatusOr<std::optional<std::string>> ReadWhole(const std::string& folder, const char* name,
                                                     uint64_t max_bytes) {
  const std::string path = absl::StrCat(folder, "/", name);
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  if (!file.valid()) {
    if (errno == ENOENT) return std::nullopt;
    return ErrnoError("cannot open ", path);
  }
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(file.get()));
  std::string stored(std::min(size_bytes, max_bytes), '\0');
  KVLOFT_RETURN_IF_ERROR(WithContext(path, ReadAt(file.get(), 0, BytesIn(stored))));
  return stored;
}

absl::Status ReplaceAtomically(const ArenaFiles& files, const char* name, std::string stored) {
  // The path may now lead to another daemon's folder, or to one that a restart would not read.
  if (files.Gone()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the files in ", files.folder, " were removed, replaced or unmounted"));
  }
  const std::string path = absl::StrCat(files.folder, "/", name);
  const std::string temporary = path + ".new";
  const std::string temporary_name = absl::StrCat(name, ".new");
  const int folder = files.lock.get();
  const UniqueFd file(openat(folder, temporary_name.c_str(),
                             O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError("cannot create ", temporary);
  KVLOFT_RETURN_IF_ERROR(WithContext(temporary, WriteAt(file.get(), 0, BytesIn(stored))));
  if (fsync(file.get()) != 0) return ErrnoError("cannot sync ", temporary);
  if (renameat(folder, temporary_name.c_str(), folder, name) != 0) {
    return ErrnoError("cannot replace ", path);
  }
  if (fsync(folder) != 0) return ErrnoError("cannot sync ", files.folder);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PurgeLedger> ReadPurges(const ArenaFiles& files) {
  KVLOFT_ASSIGN_OR_RETURN(const std::optional<std::string> stored,
                          ReadWhole(files.folder, kPurgeFileName, PurgeLedger::kMaxStoredBytes));
  return stored ? PurgeLedger::Parse(*stored) : PurgeLedger();
}

absl::StatusOr<std::optional<StoredPlaces>> ReadPlaces(const std::string& folder) {
  KVLOFT_ASSIGN_OR_RETURN(const std::optional<std::string> stored,
                          ReadWhole(folder, kPlacesFileName, kMaxStoredPlacesBytes));
  if (!stored) return std::nullopt;
  return ParsePlaces(*stored);
}

absl::Status WritePurges(const ArenaFiles& files, const PurgeLedger& purges) {
  return ReplaceAtomically(files, kPurgeFileName, purges.Serialize());
}

absl::Status WritePlaces(const ArenaFiles& files, PlaceId holder, const PlaceList& places) {
  return ReplaceAtomically(files, kPlacesFileName, SerializePlaces(holder, places));
}

}  // namespace kvloft
