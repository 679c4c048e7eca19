// A client of a daemon with paged memory registered. Its calls move bytes, and check only that all
// of the chunks moved.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "bench/paged_memory.h"
#include "client/cpp/client.h"

namespace kvloft::bench {

// Fails unless all of the `chunks` moved.
absl::Status WaitForAll(client::Transfer transfer, uint32_t chunks);

class Engine {
 public:
  // Several engines may share `memory`.
  static absl::StatusOr<Engine> Attach(const std::string& address,
                                       std::shared_ptr<PagedMemory> memory);

  const client::Client& client() const { return client_; }
  const std::shared_ptr<PagedMemory>& memory() const { return memory_; }

  // Of the chunks from `start` on, until the store is acknowledged.
  absl::StatusOr<absl::Duration> TimeStore(const Prefix& prefix, uint32_t start = 0) const;
  // Neither counts the release of the lease.
  absl::StatusOr<absl::Duration> TimeLookup(const Prefix& prefix) const;
  absl::StatusOr<absl::Duration> TimeLookupAndLoad(const Prefix& prefix) const;

 private:
  Engine(client::Client client, client::Cache cache, client::Memory registered,
         std::shared_ptr<PagedMemory> memory);
  absl::StatusOr<client::Hit> FindWhole(const Prefix& prefix) const;

  std::shared_ptr<PagedMemory> memory_;
  client::Client client_;
  client::Cache cache_;
  client::Memory registered_;
};

}  // namespace kvloft::bench
