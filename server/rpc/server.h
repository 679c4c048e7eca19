// The daemon's listeners: gRPC on each address, and the descriptor socket beside each Unix one.
// They turn messages into calls on the cache and decide nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/size.h"
#include "common/thread_pool.h"
#include "server/access/access_options.h"
#include "server/access/keyring.h"
#include "server/cache/cache.h"

namespace kvloft {

class CudaIpc;

struct RpcOptions {
  // With this much, no limit of docs/protocol.md is lowered.
  static constexpr uint64_t kAmpleMessageBytes = 1536 * kMiB;

  std::vector<Address> addresses;
  AccessOptions access;
  // Of `access`. The server reloads it.
  Keyring* keyring = nullptr;
  // Opens CUDA IPC regions. Without it their registration is refused.
  CudaIpc* cuda = nullptr;
  // The memory for messages, in gRPC's buffers and in the hands of unfinished calls.
  uint64_t message_bytes = kAmpleMessageBytes;
  // Writes what Admin.Status answers.
  std::function<std::string(const CacheStats&)> status_json;
};

class RpcServer {
 public:
  // Serves from the moment it returns. `copy_workers` make the copies of host memory. The cache,
  // the workers and what `options` points to must outlive the server.
  // AlreadyExists if a live daemon has one of the sockets or a port is taken; InvalidArgument if an
  // address cannot work on this machine.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Cache& cache, ThreadPool& copy_workers,
                                                          RpcOptions options);
  // Calls Cache::Stop, ends every call and removes the sockets. It does not wait for clients, but
  // it does wait for the cache to answer the transfers under way, so keep calling Cache::Tick.
  ~RpcServer();

  // In the order given, with the port that was bound in place of port 0.
  const std::vector<Address>& addresses() const;

 private:
  struct Impl;
  explicit RpcServer(std::unique_ptr<Impl> impl);

  const std::unique_ptr<Impl> impl_;
};

}  // namespace kvloft
