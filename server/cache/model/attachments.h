// The clients that are attached, and the memory that each has registered. An attachment lasts as
// long as its client's liveness stream, and owns its leases and unfinished stores. Any thread may
// call it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/fair_limiter.h"
#include "common/fence.h"
#include "common/mutex.h"
#include "server/cache/model/namespaces.h"
#include "server/transfer/layout.h"

namespace kvloft {

// A rank's memory, and how the chunks of one namespace lie in it. Immutable.
struct Registration {
  // The permit `pieces` is held for as long as the layouts exist.
  static absl::StatusOr<std::shared_ptr<const Registration>> Create(
      std::shared_ptr<const Namespace> space, std::shared_ptr<EngineMemory> memory,
      const std::vector<LayoutSpec>& specs, FairLimiter::Permit pieces = nullptr);

  std::shared_ptr<const Namespace> space;
  std::shared_ptr<EngineMemory> memory;
  // By group. An unfinished store keeps these without keeping the memory mapped.
  std::shared_ptr<const std::vector<Layout>> layouts;
};

class Attachment {
 public:
  Attachment(EngineInfo engine, uint64_t number) : engine_(std::move(engine)), number_(number) {}

  // Its place in the order of attaching.
  uint64_t number() const { return number_; }
  const std::string& tenant() const { return engine_.tenant; }
  bool ended() const { return ended_; }
  // Releases the registrations. Transfers under way keep theirs until their copies have ended.
  void End();

  absl::StatusOr<UniqueFd> OpenFence();
  // Valid for as long as the attachment exists.
  absl::StatusOr<const FencePage*> FindFence() const;

  absl::StatusOr<MemoryId> Register(std::shared_ptr<const Registration> registration);
  absl::StatusOr<std::shared_ptr<const Registration>> Unregister(MemoryId id);
  absl::StatusOr<std::shared_ptr<const Registration>> FindMemory(MemoryId id) const;

  // Bounds the transfers under way. Each success is followed by one EndTransfer.
  absl::Status BeginTransfer();
  void EndTransfer() { --transfers_; }
  uint32_t transfers() const { return transfers_; }

  void RecordError(const absl::Status& error);
  void RecordPrefill(const PrefillCost& prefill);
  void RecordEngineCache(std::optional<uint64_t> capacity_bytes);
  // Returns a line for the log if the engine has stopped using the namespace just now.
  absl::StatusOr<std::optional<std::string>> RecordAudits(const Namespace& space,
                                                          const AuditReport& report);
  EngineStats Stats() const;

 private:
  const EngineInfo engine_;
  const uint64_t number_;
  std::atomic<bool> ended_ = false;
  std::atomic<uint32_t> transfers_ = 0;

  mutable Mutex mutex_{LockRank::kAttachment};
  UniqueFd fence_fd_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<FencePage> fence_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<MemoryId, std::shared_ptr<const Registration>> memory_
      ABSL_GUARDED_BY(mutex_);
  uint64_t last_memory_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
  std::optional<PrefillCost> prefill_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> engine_cache_bytes_ ABSL_GUARDED_BY(mutex_);
  AuditCounts audits_ ABSL_GUARDED_BY(mutex_);
  std::vector<StoppedNamespace> stopped_namespaces_ ABSL_GUARDED_BY(mutex_);
};

class Attachments {
 public:
  Attachments();

  absl::StatusOr<AttachmentId> Add(EngineInfo engine);
  absl::StatusOr<std::shared_ptr<Attachment>> Find(AttachmentId id, absl::string_view tenant) const;
  // Bounds the memory that layouts take.
  absl::StatusOr<FairLimiter::Permit> ClaimPieces(absl::string_view tenant,
                                                  const std::vector<LayoutSpec>& layouts);
  void End(AttachmentId id);
  void EndAll();
  std::vector<EngineStats> Stats() const;
  uint64_t TransfersOf(absl::string_view tenant) const;

 private:
  FairLimiter limiter_;
  FairLimiter pieces_;
  mutable Mutex mutex_{LockRank::kCacheTable};
  absl::flat_hash_map<AttachmentId, std::shared_ptr<Attachment>> attachments_
      ABSL_GUARDED_BY(mutex_);
  uint64_t added_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
