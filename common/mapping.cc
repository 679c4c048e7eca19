#include "common/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "common/status.h"

namespace kvloft {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

}  // namespace

absl::StatusOr<Mapping> Mapping::OfFile(int fd, size_t size_bytes) {
  return Map(fd, size_bytes, MAP_SHARED);
}

absl::StatusOr<Mapping> Mapping::Anonymous(size_t size_bytes) {
  return Map(-1, size_bytes, MAP_PRIVATE | MAP_ANONYMOUS);
}

absl::StatusOr<Mapping> Mapping::Map(int fd, size_t size_bytes, int flags) {
  // Huge pages need an aligned address, so take more than is needed and give the ends back.
  const size_t span_bytes = size_bytes + kHugePageBytes;
  void* span = mmap(nullptr, span_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (span == MAP_FAILED) return ErrnoError("cannot map ", size_bytes, " bytes");
  const size_t head_bytes = -reinterpret_cast<uintptr_t>(span) % kHugePageBytes;
  std::byte* const address = static_cast<std::byte*>(span) + head_bytes;
  if (mmap(address, size_bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
    absl::Status error = ErrnoError("cannot map ", size_bytes, " bytes");
    munmap(span, span_bytes);
    return error;
  }
  const size_t mapped_bytes = size_bytes + -size_bytes % getpagesize();
  if (head_bytes > 0) munmap(span, head_bytes);
  munmap(address + mapped_bytes, kHugePageBytes - head_bytes);
  Mapping mapping;
  mapping.bytes_ = Bytes(address, size_bytes);
  return mapping;
}

void MoveToHugePages(Bytes bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  madvise(bytes.data(), bytes.size(), kCollapse);
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<UniqueFd> CreateSealedMemory(const char* name, size_t size_bytes) {
  UniqueFd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError("cannot create ", size_bytes, " bytes of shared memory");
  }
  return fd;
}

}  // namespace kvloft
