// The room in the pool for one store, from its first slice until it is published. Nobody else sees
// that room, so a store that is given up leaves no trace.
//
// Its slices may fill it from several threads at once. Publish comes after them all.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/cache/model/engine_blocks.h"
#include "server/cache/tiering/cascade.h"

namespace kvloft {

class Reservation {
 public:
  struct Room {
    size_t index;  // In the chain.
    Pin pin;
    std::optional<uint64_t> checksum;  // If a copy computed it on the way.
  };

  // Skips the chunks that some tier holds, and takes room for the others, head first, until the
  // pool has no more. What finds none is counted as dropped.
  Reservation(Hierarchy& hierarchy, std::shared_ptr<const Chain> chain, const EngineBlocks& blocks,
              uint32_t slices);

  const Chain& chain() const { return *chain_; }
  absl::Span<Room> rooms() { return absl::MakeSpan(rooms_); }

  // What the client is told if the store succeeds, and how many leading chunks are held without it.
  const TransferResult& result() const { return result_; }
  uint32_t held_already() const { return held_already_; }

  bool purged() const { return hierarchy_.retention.Purged(chain_->stamp()); }
  // For a store that waits for its client: why it must be given up, if a purge waits for its room.
  std::optional<StoreDrop> InTheWayOfPurge() const;

  // Makes the chunks visible. They are sealed, at once if their checksums are known and else in the
  // background, and then cascaded. The ticket is kept until the cascades have ended.
  void Publish(absl::Span<const std::unique_ptr<Cascade>> cascades, InflightGuard ticket);
  // In place of Publish: counts the chunks as dropped.
  void GiveUp(StoreDrop reason);

 private:
  bool KeepIfHeld(const ChunkId& id, bool offered);
  // Says why not, if it finds none.
  std::optional<StoreDrop> TakeRoom(size_t index);

  Hierarchy& hierarchy_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t start_;
  const std::optional<uint32_t> socket_;
  ThreadPool* const checkers_;
  const absl::Time began_;
  const Access use_;
  std::vector<Room> rooms_;
  std::vector<Pin> only_copies_;  // Of the chain's other chunks, which no other tier has.
  TransferResult result_;
  uint32_t held_already_ = 0;
};

}  // namespace kvloft
