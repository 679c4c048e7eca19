#include "server/cache/access_log/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/file_io.h"
#include "common/size.h"
#include "common/status.h"
#include "server/arena/format/access_log_name.h"

namespace kvloft {
namespace {

// This much stays free, for the arena's table to grow into and for its small files.
constexpr uint64_t kSpareBytes = 2 * kMiB;
// The table takes up to 2.74% of the data file's size, and all bookkeeping may take 3%.
constexpr uint64_t kDataBytesPerLogByte = 400;

UniqueFd OpenLogIn(const std::string& folder, int access) {
  const std::string path = absl::StrCat(folder, "/", kAccessLogName);
  return UniqueFd(open(path.c_str(), access | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
}

absl::Status WriteText(int fd, uint64_t offset_bytes, absl::string_view text) {
  return WriteAt(fd, offset_bytes, {reinterpret_cast<const std::byte*>(text.data()), text.size()});
}

}  // namespace

std::string LogFile::Read(const std::string& folder, uint64_t max_bytes) {
  const UniqueFd file = OpenLogIn(folder, O_RDONLY);
  if (!file.valid()) return "";
  std::string bytes(std::min(FileSize(file.get()).value_or(0), max_bytes), '\0');
  const Bytes buffer(reinterpret_cast<std::byte*>(bytes.data()), bytes.size());
  if (!ReadAt(file.get(), 0, buffer).ok()) bytes.clear();
  return bytes;
}

absl::Status LogFile::Update(const AccessLog& log) {
  KVLOFT_RETURN_IF_ERROR(Open());
  const Room room = MeasureRoom();
  const uint64_t most_bytes = std::min(room.allowed_bytes, room.spare_bytes);
  absl::Status no_room = absl::ResourceExhaustedError("its file system has no room to spare");
  if (std::max(most_bytes, room.held_bytes) < LogHeader::kMaxBytes) return no_room;
  // If something else has filled the file system, the file keeps its space and takes no more.
  const bool may_grow = room.held_bytes <= room.spare_bytes;
  if (may_grow && room.held_bytes > most_bytes) cursors_.clear();
  const std::vector<bool> wanted =
      log.SlotsWithin(may_grow ? most_bytes - LogHeader::kMaxBytes : UINT64_MAX);
  absl::Status status = WriteHeader(log.header());
  if (status.ok()) status = WriteSlots(log, wanted, may_grow);
  if (!status.ok()) {
    header_.clear();
    cursors_.clear();
    return status;
  }
  const bool whole = std::find(wanted.begin(), wanted.end(), false) == wanted.end();
  if (may_grow && (whole || most_bytes == room.allowed_bytes)) return absl::OkStatus();
  return no_room;
}

absl::Status LogFile::Open() {
  if (file_.valid()) return absl::OkStatus();
  UniqueFd file = OpenLogIn(folder_, O_WRONLY);
  struct stat status{};
  if (!file.valid() || fstat(file.get(), &status) != 0) return ErrnoError("cannot open it");
  const std::pair identity(status.st_dev, status.st_ino);
  if (identity_.value_or(identity) != identity) return absl::NotFoundError("it was replaced");
  identity_ = identity;
  file_ = std::move(file);
  return absl::OkStatus();
}

// The chunks come first, so the pages that the data file has yet to take do not count as free.
LogFile::Room LogFile::MeasureRoom() const {
  struct stat own{};
  struct stat data{};
  if (fstat(file_.get(), &own) != 0 || stat((folder_ + "/kvloft.data").c_str(), &data) != 0) {
    return {.allowed_bytes = LogHeader::kMaxBytes + slack_bytes_};
  }
  Room room{
      .held_bytes = static_cast<uint64_t>(own.st_blocks) * S_BLKSIZE,
      .allowed_bytes = LogHeader::kMaxBytes + data.st_size / kDataBytesPerLogByte + slack_bytes_};
  // A tmpfs mounted without a size reports no blocks at all.
  if (struct statvfs volume{}; fstatvfs(file_.get(), &volume) == 0 && volume.f_blocks > 0) {
    const uint64_t free_bytes = volume.f_bavail * volume.f_frsize + room.held_bytes;
    const uint64_t promised_bytes = std::max<int64_t>(data.st_size - data.st_blocks * S_BLKSIZE, 0);
    room.spare_bytes = free_bytes - std::min(free_bytes, promised_bytes + kSpareBytes);
  }
  return room;
}

// The header is overwritten in place, so the allowances are in the file at every moment.
absl::Status LogFile::WriteHeader(const LogHeader& header) {
  const std::string former = std::exchange(header_, header.Serialize());
  return former == header_ ? absl::OkStatus() : WriteText(file_.get(), 0, header_);
}

absl::Status LogFile::WriteSlots(const AccessLog& log, const std::vector<bool>& wanted,
                                 bool may_grow) {
  for (size_t slot = 0; slot < cursors_.size(); ++slot) {
    if (!wanted[slot] && cursors_[slot].size_bytes > 0) cursors_.clear();
  }
  if (cursors_.empty()) {
    KVLOFT_RETURN_IF_ERROR(Resize(file_.get(), header_.size()));
    cursors_.resize(wanted.size());
  }
  const uint64_t slot_bytes = log.header().slot_bytes;
  for (size_t slot = 0; slot < cursors_.size(); ++slot) {
    if (!wanted[slot]) continue;
    const AccessLog::SlotChange change = log.ChangeSince(slot, cursors_[slot], may_grow);
    if (change.bytes.empty()) continue;
    KVLOFT_RETURN_IF_ERROR(WriteText(
        file_.get(), LogHeader::kMaxBytes + slot * slot_bytes + change.offset_bytes, change.bytes));
  }
  return absl::OkStatus();
}

}  // namespace kvloft
