#include "common/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "common/status.h"

namespace kvloft {

absl::StatusOr<Mapping> Mapping::OfFile(int fd, size_t size_bytes) {
  return Map(fd, size_bytes, MAP_SHARED);
}

absl::StatusOr<Mapping> Mapping::Anonymous(size_t size_bytes) {
  return Map(-1, size_bytes, MAP_PRIVATE | MAP_ANONYMOUS);
}

absl::StatusOr<Mapping> Mapping::Map(int fd, size_t size_bytes, int flags) {
  void* address = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map ", size_bytes, " bytes");
  Mapping mapping;
  mapping.bytes_ = Bytes(static_cast<std::byte*>(address), size_bytes);
  return mapping;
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
