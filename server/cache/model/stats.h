// A reading of the cache, for `kvloft status` and the metrics. Counts start with the process.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/histogram.h"
#include "server/cache/model/requests.h"
#include "server/policy/hit_ratio_curve.h"
#include "server/policy/read_meter.h"
#include "server/tiers/tier.h"

namespace kvloft {

// Every reason is present, at zero too. reasons.h lists them.
using CountByReason = std::map<std::string, uint64_t>;

enum class Breaker : uint8_t { kClosed, kOpenForWrites, kOpen };

// See TierGuard. The pool has none, and keeps the defaults.
struct GuardStats {
  bool read_only = false;
  Breaker breaker = Breaker::kClosed;
  uint64_t trips = 0;
  uint64_t timeouts = 0;      // Calls that missed their deadline.
  uint64_t queued_calls = 0;  // Reads and writes in flight.
  uint64_t stuck_bytes = 0;   // Held by calls that have timed out and still hang.
};

struct TenantUsage {
  std::string tenant;
  uint64_t used_bytes = 0;
  uint64_t quota_bytes = 0;
};

struct TierStats {
  TierState state;
  uint64_t hit_tokens = 0;
  // For the pool: chunks copied to engines, and chunks stored or promoted into it.
  uint64_t read_bytes = 0;
  uint64_t written_bytes = 0;
  uint64_t checksum_failures = 0;  // With the damage found at start-up.
  uint64_t io_errors = 0;
  uint64_t backlog_bytes = 0;  // Waiting to be written to this tier.
  CountByReason dropped_chunks;
  // For the pool, of one batch of copies; for the others, of one chunk.
  Latencies read_latency;
  Latencies write_latency;
  // What this tier alone would hit at other sizes. Capacities are in bytes.
  std::vector<CurvePoint> curve;
  std::vector<TenantUsage> tenants;
  bool purge_pending = false;  // It may still have bytes of purged chunks.
  GuardStats guard;
  uint64_t kept_bytes = 0;     // Under timed pins (`keep_seconds`).
  uint64_t offered_bytes = 0;  // The part of the pool's `written_bytes` that came with offers.
  // The pool has none of these three.
  ReadSpeed read_speed;
  uint64_t unread_namespaces = 0;               // Of which only a sample is written.
  std::optional<double> write_allowance_bytes;  // What is left of its budget, if it has one.
};

// A pool, a drive or a shared tier that the daemon has had, and that is in none of its tiers now.
struct AbsentPlace {
  std::string kind;
  std::string location;
  bool purge_pending = false;
};

struct AuditCounts {
  uint64_t passed = 0;
  uint64_t failed = 0;
};

// A namespace that an engine neither uses nor feeds any more, because its hits failed the audit.
struct StoppedNamespace {
  NamespaceId id;
  std::string name;
  std::string reason;
};

struct EngineStats {
  EngineInfo info;
  std::string copy_path;  // Empty until it registers memory.
  uint64_t registered_bytes = 0;
  std::string last_error;
  std::string copy_path_reason;        // Empty unless the path is staged.
  std::optional<PrefillCost> prefill;  // Of its latest lookup that had one.
  AuditCounts audits;
  std::vector<StoppedNamespace> stopped_namespaces;
  std::optional<uint64_t> engine_cache_bytes;  // If it has reported a prefix cache of its own.
};

struct NamespaceStats {
  NamespaceId id;
  NamespaceSpec spec;
  uint64_t lookup_tokens = 0;
  uint64_t hit_tokens = 0;
  CountByReason missed_tokens;
  uint64_t lookups = 0;        // Once for each request.
  uint64_t short_lookups = 0;  // Those without one whole chunk.
  uint64_t engine_tokens = 0;  // What the engines held already.
};

struct CacheStats {
  std::string only_tenant;  // Empty unless the reading is of one tenant.
  uint64_t leases = 0;
  uint64_t transfers_in_flight = 0;  // With the stores that wait for more slices.
  uint64_t lookup_tokens = 0;
  uint64_t hit_tokens = 0;
  CountByReason missed_tokens;
  Latencies lookup_latency;
  Latencies load_latency;
  Latencies store_latency;
  std::vector<TierStats> tiers;  // The pool first.
  std::vector<AbsentPlace> absent_storage;
  std::vector<EngineStats> engines;  // One for each attachment.
  std::vector<NamespaceStats> namespaces;
  AuditCounts audits;  // With those of the engines that have gone.
};

}  // namespace kvloft
