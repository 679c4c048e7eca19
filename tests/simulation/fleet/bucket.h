// The storage of the fleet's shared tier, in memory. Calls take time, and others see an object grow
// while it is written. A node that is cut off may not learn whether its last call took effect.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "server/tiers/shared/object_store.h"
#include "tests/simulation/fleet/fleet.h"

namespace kvloft::simulation {

class Bucket {
 public:
  std::unique_ptr<ObjectStore> ConnectFrom(const Node& node);
  // Whether a file of the journal is half written.
  bool Torn() const;
  // Visits the objects that were written before that uptime.
  void Scan(absl::Duration before, absl::FunctionRef<void(absl::Span<const uint64_t>)> visit) const;

 private:
  class Connection;
  struct Object {
    std::string bytes;
    absl::Duration written;
    bool whole = true;
  };

  std::map<std::string, Object> objects_;
};

}  // namespace kvloft::simulation
