// What lasts from one run of the daemon to the next within a seed: the settings and the model.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "server/cache/model/requests.h"
#include "server/policy/policy.h"
#include "tests/simulation/model.h"

namespace kvloft::simulation {

inline constexpr char kPoolFolder[] = "pool";

struct Disk {
  std::vector<std::string> folders;
  uint64_t pages = 0;  // Of each drive.
};

struct World {
  NamespaceSpec SpecOf(const Space& space) const {
    return {.tenant = space.tenant_name(),
            .name = space.model_name(),
            .chunk_tokens = 16,
            .groups = groups[space.model]};
  }

  std::array<std::vector<GroupSpec>, kModels> groups;
  Policy policy = Policy::kAdaptive;
  uint64_t pool_pages = 0;
  std::vector<Disk> disks;
  // The first disk has room for every chunk there is, so it never evicts.
  bool roomy = false;
  // Of each tier, for each tenant.
  double share = 1;

  // These are for the present run.
  bool drives_fail = false;
  uint8_t suspensions = 0;
  std::array<std::optional<LeaseId>, kTenants> latest_lease;

  Model model;
};

// Plays the seed that the dice have been given, in an empty working folder.
void PlayWorld();

}  // namespace kvloft::simulation
