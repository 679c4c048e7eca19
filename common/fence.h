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

class FencePage {
 public:
  static constexpr uint32_t kSlots = 1024;
  static constexpr size_t kSizeBytes = kSlots * sizeof(FenceSlot);

  // `mapping` is kSizeBytes long.
  explicit FencePage(Mapping mapping) : mapping_(std::move(mapping)) {}

  FenceSlot& slot(uint32_t index) const {
    return reinterpret_cast<FenceSlot*>(mapping_.data())[index];
  }

 private:
  Mapping mapping_;
};

static_assert(sizeof(FenceSlot) == 16 && std::atomic<uint64_t>::is_always_lock_free);

}  // namespace kvloft
