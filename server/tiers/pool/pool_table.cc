#include "server/tiers/pool/pool_table.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <utility>

#include "common/file_io.h"
#include "common/status.h"

namespace kvloft {
namespace {

// The record's checksum is cleared first and written last, so a process that is killed in between
// leaves an empty slot.
void StoreRecord(std::byte* slot, const Record& record) {
  std::byte* const check = slot + offsetof(Record, check);
  std::memset(check, 0, sizeof record.check);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(slot, &record, offsetof(Record, check));
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(check, &record.check, sizeof record.check);
}

}  // namespace

absl::Status PoolTable::Attach(const ArenaFiles& files, uint64_t capacity_pages) {
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(files.table.get()));
  KVLOFT_ASSIGN_OR_RETURN(
      Mapping mapping,
      Mapping::OfFile(files.table.get(), std::max(size_bytes, SlotOffset(capacity_pages))));
  MutexLock lock(mutex_);
  fd_ = files.table.get();
  mapping_ = std::move(mapping);
  allocated_bytes_ = 0;
  if (EnsureAllocated(size_bytes)) return absl::OkStatus();
  mapping_ = {};
  return InvalidArgument("the file system of ", files.folder, " is full; free some space");
}

void PoolTable::Detach() {
  Mapping former;  // It is unmapped after the lock is released.
  MutexLock lock(mutex_);
  std::swap(former, mapping_);
  allocated_bytes_ = 0;
}

void PoolTable::Store(const Placement& placement) {
  const auto records = Record::Of(placement);
  MutexLock lock(mutex_);
  for (size_t i = 0; i < records.size(); ++i) {
    const uint64_t offset_bytes = SlotOffset(placement.extents[i].slot);
    if (!EnsureAllocated(offset_bytes + sizeof(Record))) return;
    StoreRecord(mapping_.data() + offset_bytes, records[i]);
  }
}

void PoolTable::Clear(uint32_t slot) {
  MutexLock lock(mutex_);
  if (SlotOffset(slot) + sizeof(Record) > allocated_bytes_) return;
  StoreRecord(mapping_.data() + SlotOffset(slot), Record{});
}

// Allocates the first `size_bytes` of the file, and a step more. Returns false if it cannot.
// `size_bytes` must be the end of a record, so that the file never ends in part of one.
bool PoolTable::EnsureAllocated(uint64_t size_bytes) {
  if (size_bytes <= allocated_bytes_) return true;
  if (size_bytes > mapping_.size()) return false;
  size_bytes = std::min<uint64_t>(size_bytes + kStepBytes, mapping_.size());
  if (posix_fallocate(fd_, allocated_bytes_, size_bytes - allocated_bytes_) != 0) return false;
  allocated_bytes_ = size_bytes;
  return true;
}

}  // namespace kvloft
