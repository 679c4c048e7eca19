// Ends calls that gRPC cannot. While a write to a full socket is pending, gRPC completes no call on
// that connection, whatever its deadline and even if it is cancelled. So a frozen daemon would hang
// its clients, and the only way out is to shut the socket down. Any thread may call it.
#pragma once

#include <memory>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/internal/deadline.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace kvloft::client::internal {

class Watchdog {
 public:
  static constexpr absl::Duration kSweepInterval = absl::Milliseconds(100);

  // Registers one call with the watchdog until it is destroyed. It does nothing without a socket.
  class Watch {
   public:
    Watch(Watchdog& watchdog, std::shared_ptr<const UniqueFd> socket, Deadline deadline);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    friend class Watchdog;

    Watchdog& watchdog_;
    const std::shared_ptr<const UniqueFd> socket_;
    const Deadline deadline_;
  };

  // Shuts down each socket that is full and has a call past its deadline.
  void Sweep();
  // Shuts down each socket that has a call under way.
  void ShutDownAll();

 private:
  Mutex mutex_;
  absl::flat_hash_set<const Watch*> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft::client::internal
