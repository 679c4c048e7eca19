// The connections that were handed to gRPC, which closes them without telling us. One thread at a
// time may call it.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/container/flat_hash_map.h"
#include "common/unique_fd.h"

namespace kvloft {

class Connections {
 public:
  // A descriptor of the connection for gRPC to own, or nothing if there are too many.
  std::optional<int> Admit(const UniqueFd& connection);
  // Breaks them all. gRPC's own shutdown waits for writes under way, and one to a stopped client
  // never ends.
  void Sever();

 private:
  // By descriptor. The inode tells whether the number still means the same socket.
  absl::flat_hash_map<int, ino_t> inodes_;
  bool full_ = false;
};

}  // namespace kvloft
