// The connections that were handed to gRPC, which closes them without telling us. Any thread may
// call it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "common/clock.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "common/unique_fd.h"
#include "server/access/authenticator.h"

namespace kvloft {

class Connections {
 public:
  // `limit` is shared out among the users, and apart from them among the hosts.
  explicit Connections(uint64_t limit);

  // A descriptor of the connection for gRPC to own, or nothing if its user or host has too many.
  std::optional<int> Admit(const UniqueFd& connection);
  // Who is behind a descriptor that gRPC still has. Null for TCP.
  std::shared_ptr<const UnixUser> UserOf(int fd) const;

  // gRPC ends no call, not even a cancelled one, while a write to its socket is under way, and one
  // to a stopped client never ends. So these break connections: those whose socket has stayed full
  // for StallWatch::kLimit, and all. Call Sweep each second; it also frees the places of closed
  // ones.
  void Sweep();
  void DisconnectAll();

 private:
  struct Open {
    ino_t inode = 0;  // Tells whether the number still means the same socket.
    FairLimiter::Permit permit;
    int unsent_bytes = 0;  // 0 unless the socket was full when it was last looked at.
    absl::Time unchanged_since;
  };

  const SteadyClock clock_;
  // Apart, so that the network cannot shut out this machine's engines.
  FairLimiter unix_limiter_;
  FairLimiter tcp_limiter_;

  Mutex mutex_;
  absl::flat_hash_map<int, Open> open_ ABSL_GUARDED_BY(mutex_);  // By descriptor, as is `users_`.
  absl::Time next_warning_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // Each call takes this one, so no system call is made under it.
  mutable Mutex users_mutex_;
  absl::flat_hash_map<int, std::shared_ptr<const UnixUser>> users_ ABSL_GUARDED_BY(users_mutex_);
};

}  // namespace kvloft
