// A temporary daemon for `kvloft doctor --gpu`: a second copy of this program, with folders of its
// own. One thread uses it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"

namespace kvloft {

class TrialDaemon {
 public:
  // Returns once the daemon answers. Its pool is in a new folder under `memory_path`. The daemon is
  // killed when the calling thread exits.
  static absl::StatusOr<std::unique_ptr<TrialDaemon>> Start(const std::string& memory_path,
                                                            uint64_t pool_bytes);
  TrialDaemon(const TrialDaemon&) = delete;
  TrialDaemon& operator=(const TrialDaemon&) = delete;
  ~TrialDaemon();

  const client::Client& client() const { return *client_; }
  std::string Log() const;

 private:
  TrialDaemon() = default;
  std::string address() const { return "unix://" + folder_ + "/kvloft.sock"; }
  absl::Status Spawn(uint64_t pool_bytes);
  absl::Status Connect();

  std::string folder_;
  std::string pool_folder_;
  pid_t pid_ = -1;
  std::optional<client::Client> client_;
};

}  // namespace kvloft
