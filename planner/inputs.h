// What a prediction starts from.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/size.h"
#include "planner/kv_size.h"
#include "planner/prefill.h"
#include "planner/storage_probe.h"
#include "server/policy/policy.h"

namespace kvloft::plan {

// A tier that might stand behind the memory pool. Each is judged alone.
struct Candidate {
  std::string name;
  bool shared = false;  // By all replicas. Otherwise each has its own.
  uint64_t size_bytes = 0;
  StorageSpeed speed;
  bool measured = false;
  std::string yaml;  // Its entry in the daemon's `tiers`.
};

struct Deployment {
  // From a candidate, or with none from the pool, to the engine.
  double BytesPerSecond(const Candidate* tier) const {
    return tier == nullptr || memory_bytes_per_second < tier->speed.read_bytes_per_second
               ? memory_bytes_per_second
               : tier->speed.read_bytes_per_second;
  }

  // What the GPUs of a replica hold together, in the whole model's bytes.
  double GpuBytes() const {
    return static_cast<double>(gpu_kv_bytes) * static_cast<double>(kv.bytes_per_token) /
           static_cast<double>(kv.rank_bytes_per_token);
  }

  KvSize kv;
  PrefillCurve prefill;
  uint64_t gpu_kv_bytes = 0;  // On each GPU.
  uint32_t replicas = 1;      // Requests reach them at random.
  uint64_t memory_bytes = 64 * kGiB;
  double memory_bytes_per_second = 20e9;
  double restore_overhead_seconds = 0.02;  // Of each request that loads anything.
  Policy policy = Policy::kAdaptive;
  std::vector<Candidate> tiers;
};

// Users who take turns, and each send their own context again and again.
struct Users {
  uint64_t count = 0;
  uint64_t context_tokens = 0;
  uint64_t turns = 10;
};

}  // namespace kvloft::plan
