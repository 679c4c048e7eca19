// Tells clients which tier holds which chunk, now and from now on. Any thread may call it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/fair_limiter.h"
#include "server/cache/events/change_log.h"
#include "server/cache/events/event_stream.h"
#include "server/cache/feedback/removal_reasons.h"
#include "server/cache/model/namespaces.h"
#include "server/cache/stack/tier_stack.h"

namespace kvloft {

class Events {
 public:
  // Observes every tier for as long as it exists.
  Events(const TierStack& tiers, const Namespaces& namespaces, RemovalReasons& removal_reasons);
  // No stream may be left.
  ~Events();

  // Of one namespace, or of all if `only` is null.
  absl::StatusOr<std::unique_ptr<EventStream>> Watch(std::shared_ptr<const Namespace> only,
                                                     const WatchParams& params);
  absl::StatusOr<std::vector<ChunkEvent>> Locate(const Namespace& space,
                                                 absl::Span<const Key> keys) const;

 private:
  class Stream;

  void Observe(Level level, const Observer& observer) const;
  std::vector<ChunkEvent> Runs(absl::Span<const ChunkChange> changes) const;

  const TierStack& tiers_;
  const Namespaces& namespaces_;
  std::vector<std::string> tier_names_;  // By level.
  FairLimiter limiter_;
  ChangeLog log_;
};

}  // namespace kvloft
