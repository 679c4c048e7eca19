// The page through which a client takes back a transfer without the daemon's help, even from a
// daemon that is stopped in the middle of it. Any thread of either process may call it.
//
// A slot is two 64-bit words, each written by one side only, so a client needs no compare-and-swap:
// just a store, a full barrier and a load. Each side writes its word and then reads the other's, so
// at least one of a racing Cancel and Claim sees the other.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "common/mapping.h"

namespace kvloft {

class FenceSlot {
 public:
  // The client's side. A generation is never 0 and never used twice on a page.
  void Begin(uint64_t generation) { wanted_.store(generation); }
  void Cancel() { wanted_.store(0); }
  // False after Cancel means that no copy will land in the transfer's blocks any more.
  bool claimed() const { return claims_.load() != 0; }

  // The daemon's side. It writes into the engine's memory only between Claim and Unclaim.
  bool Claim(uint64_t generation) {
    claims_.fetch_add(1);
    if (wanted_.load() == generation) return true;
    Unclaim();
    return false;
  }
  void Unclaim() { claims_.fetch_sub(1); }
  // True means that all that was read from the engine's memory so far was read before any Cancel.
  bool Wanted(uint64_t generation) {
    claims_.fetch_add(0);  // A full barrier that ThreadSanitizer understands.
    return wanted_.load() == generation;
  }

 private:
  std::atomic<uint64_t> wanted_;  // The generation that may go on, or 0.
  std::atomic<uint64_t> claims_;  // How many batches are being copied into the engine.
};

// How far the load in one slot has come. The daemon writes it only under a claim. A client reuses
// only a slot that has no claim, so it can clear these words then, and no earlier load writes them
// afterwards.
class LoadProgress {
 public:
  void Report(uint32_t arrived_chunks) {
    arrived_chunks_.store(arrived_chunks);
    batches_.fetch_add(1);
  }
  uint64_t arrived_chunks() const { return arrived_chunks_.load(); }
  uint64_t batches() const { return batches_.load(); }

 private:
  // The leading chunks that are in the engine's memory, and that the load will not write again.
  std::atomic<uint64_t> arrived_chunks_;
  // Batches end in any order, so this also grows while the first of them is still awaited.
  std::atomic<uint64_t> batches_;
};

// All slots come first and their progress follows, so a client may map the slots alone.
class FencePage {
 public:
  static constexpr uint32_t kSlots = 1024;
  static constexpr size_t kSizeBytes = kSlots * (sizeof(FenceSlot) + sizeof(LoadProgress));

  // `mapping` is kSizeBytes long.
  explicit FencePage(Mapping mapping) : mapping_(std::move(mapping)) {}

  FenceSlot& slot(uint32_t index) const {
    return reinterpret_cast<FenceSlot*>(mapping_.data())[index];
  }
  LoadProgress& progress(uint32_t index) const {
    return reinterpret_cast<LoadProgress*>(mapping_.data() + kSlots * sizeof(FenceSlot))[index];
  }

 private:
  Mapping mapping_;
};

static_assert(sizeof(FenceSlot) == 16 && sizeof(LoadProgress) == 16);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace kvloft
