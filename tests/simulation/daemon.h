// The daemon without its sockets, as `kvloft serve` puts it together: the real cache over the real
// pool and disk tiers, and the thread that ticks.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "server/cache/cache.h"
#include "server/tiers/pool.h"
#include "tests/simulation/world.h"

namespace kvloft::simulation {

class Daemon {
 public:
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const World& world);
  ~Daemon();

  Cache& cache() { return *cache_; }
  Workers& workers() { return workers_; }

 private:
  Daemon() = default;
  absl::Status OpenTiers(const World& world);
  void Tick();

  SteadyClock clock_;
  std::unique_ptr<Pool> pool_;
  std::vector<std::unique_ptr<Tier>> tiers_;
  Workers workers_{"workers", 2};
  std::unique_ptr<Cache> cache_;
  bool stopping_ = false;
  std::thread ticker_;
};

}  // namespace kvloft::simulation
