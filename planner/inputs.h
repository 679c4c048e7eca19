// The inputs of a prediction: the deployment, its candidate tiers and its users.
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

// A tier that could be added behind the memory pool. Each candidate is evaluated on its own.
struct Candidate {
  std::string name;
  bool shared = false;  // Whether all replicas share it. Otherwise each replica has its own.
  uint64_t size_bytes = 0;
  StorageSpeed speed;
  bool measured = false;
  std::string yaml;  // Its entry in the daemon's `tiers` setting.
};

struct Deployment {
  // Returns the bandwidth to the engine from a candidate, or from the pool if `tier` is null.
  double BytesPerSecond(const Candidate* tier) const {
    return tier == nullptr || memory_bytes_per_second < tier->speed.read_bytes_per_second
               ? memory_bytes_per_second
               : tier->speed.read_bytes_per_second;
  }

  // Returns the KV capacity of a replica's GPUs together, counted in bytes of the whole model.
  double GpuBytes() const {
    return static_cast<double>(gpu_kv_bytes) * static_cast<double>(kv.bytes_per_token) /
           static_cast<double>(kv.rank_bytes_per_token);
  }

  KvSize kv;
  PrefillCurve prefill;
  uint64_t gpu_kv_bytes = 0;  // The KV memory of each GPU.
  uint32_t replicas = 1;      // Each request goes to a random replica.
  uint64_t memory_bytes = 64 * kGiB;
  double memory_bytes_per_second = 20e9;
  double restore_overhead_seconds = 0.02;  // Each request that loads anything pays this.
  Policy policy = Policy::kAdaptive;
  std::vector<Candidate> tiers;
};

// A synthetic workload: users take turns, and each sends their own context repeatedly.
struct Users {
  uint64_t count = 0;
  uint64_t context_tokens = 0;
  uint64_t turns = 10;
};

}  // namespace kvloft::plan
