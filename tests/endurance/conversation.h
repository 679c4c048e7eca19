// Prompts whose keys and bytes follow from a number, so that any process can check what it loads.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"

namespace kvloft {

struct Conversation {
  uint64_t number = 0;
  uint32_t chunks = 0;

  std::vector<Key> Keys() const;
};

// One engine of one model. A wrong byte is DataLoss.
class Engine {
 public:
  static absl::StatusOr<Engine> Connect(const std::string& address, uint64_t chunk_bytes,
                                        uint32_t max_chunks);

  const client::Client& client() const { return client_; }
  const client::Cache& cache() const { return cache_; }

  // Computes the chunks from `start` on.
  client::Transfer Store(const Conversation& conversation, uint32_t start = 0) const;
  client::Transfer Load(const client::Hit& hit) const;
  absl::Status CheckLoaded(const Conversation& conversation, uint32_t chunks) const;
  // What an engine does with blocks that are its own again.
  void Scribble() const;

  // Each returns how many chunks arrived.
  absl::StatusOr<uint32_t> Restore(const Conversation& conversation) const;
  absl::StatusOr<uint32_t> Get(const Conversation& conversation) const;
  absl::StatusOr<uint32_t> Put(const Conversation& conversation) const;

 private:
  Engine(client::Client client, client::Cache cache, client::HostBuffer buffer)
      : client_(std::move(client)), cache_(std::move(cache)), buffer_(std::move(buffer)) {}

  client::Client client_;
  client::Cache cache_;
  client::HostBuffer buffer_;
};

}  // namespace kvloft
