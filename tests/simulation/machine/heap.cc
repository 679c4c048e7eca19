#include "tests/simulation/machine/heap.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

#include "absl/hash/hash.h"
#include "common/size.h"

// Abseil seeds its hashes with this address, which is fixed in an executable that is not
// position-independent.
const void* const absl::hash_internal::MixingHashState::kSeed = static_cast<const void*>(&kSeed);

namespace kvloft::simulation {
namespace {

constexpr uintptr_t kRegionBytes = kGiB;
constexpr uintptr_t kFirstRegion = 64 * kGiB;
constexpr size_t kHeaderBytes = __STDCPP_DEFAULT_NEW_ALIGNMENT__;
constexpr size_t kMaxPoisonBytes = 1024;

uintptr_t next = 0;
uintptr_t end = 0;

void MapRegion(uintptr_t start) {
  void* const wanted = reinterpret_cast<void*>(start);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  if (mmap(wanted, kRegionBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0) != wanted) std::abort();
  next = start;
  end = start + kRegionBytes;
}

void* Allocate(size_t size_bytes) {
  if (end == 0) MapRegion(kFirstRegion);
  if (size_bytes > kRegionBytes || next + size_bytes + 2 * kHeaderBytes > end) std::abort();
  *reinterpret_cast<size_t*>(next) = size_bytes;
  void* const block = reinterpret_cast<void*>(next + kHeaderBytes);
  next += kHeaderBytes + size_bytes + -size_bytes % kHeaderBytes;
  return block;
}

void Free(void* block) {
  if (block == nullptr) return;
  size_t& size_bytes = *reinterpret_cast<size_t*>(static_cast<char*>(block) - kHeaderBytes);
  if (size_bytes == SIZE_MAX) std::abort();  // Freed twice.
  std::memset(block, 0xdb, size_bytes < kMaxPoisonBytes ? size_bytes : kMaxPoisonBytes);
  size_bytes = SIZE_MAX;
}

}  // namespace

void RestartHeap() {
  MapRegion(kFirstRegion + kRegionBytes);
  madvise(reinterpret_cast<void*>(next), kRegionBytes, MADV_HUGEPAGE);
}

}  // namespace kvloft::simulation

void* operator new(size_t size_bytes) { return kvloft::simulation::Allocate(size_bytes); }
void operator delete(void* block) noexcept { kvloft::simulation::Free(block); }
void operator delete(void* block, size_t /*size*/) noexcept { kvloft::simulation::Free(block); }
