// The daemon without its sockets, as `kvloft serve` puts it together: the real cache over the real
// pool and tiers, and the thread that ticks.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "server/cache/cache.h"
#include "server/tiers/pool/pool.h"
#include "tests/simulation/model.h"

namespace kvloft::simulation {

struct DaemonSettings {
  using OpenTier = std::function<absl::StatusOr<std::unique_ptr<Tier>>(const TierConfig&)>;

  // The tiers are named "disk0", "disk1" and so on. `pages` is for each drive.
  void AddDisk(const std::vector<std::string>& folders, uint64_t pages, bool admit_all);
  void AddTier(TierConfig config, OpenTier open);

  PoolOptions pool;
  std::vector<std::string> drives;  // Their folders.
  RetentionConfig retention;
  std::vector<TierConfig> tiers;
  std::vector<OpenTier> openers;  // For each of them.
};

// Each tenant may fill `share` of each tier.
RetentionConfig RetentionOf(const Ttls& ttls, double share);

class Daemon {
 public:
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const DaemonSettings& settings);
  ~Daemon();

  Cache& cache() { return *cache_; }
  ThreadPool& workers() { return workers_; }

 private:
  Daemon() = default;
  void Tick();

  SteadyClock clock_;
  std::unique_ptr<Pool> pool_;
  std::vector<std::unique_ptr<Tier>> tiers_;
  ThreadPool workers_{"workers", 2};
  std::unique_ptr<Cache> cache_;
  bool stopping_ = false;
  std::thread ticker_;
};

}  // namespace kvloft::simulation
