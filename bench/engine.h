// A simulated engine: a client that has registered paged memory with a daemon. Its calls check that
// all chunks moved, but do not check their bytes.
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

  // Times a store of the chunks from `start` on, until it is acknowledged.
  absl::StatusOr<absl::Duration> TimeStore(const Prefix& prefix, uint32_t start = 0) const;
  // Neither timing includes the release of the lease.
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
