// One thread that accepts the connections of every listening socket.
//
// gRPC could listen by itself, but it unlinks a live daemon's socket, does not say why a bind
// failed, and stops accepting for good the first time that the process is out of descriptors.
#pragma once

#include <poll.h>

#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/unique_fd.h"

namespace kvloft {

class Acceptor {
 public:
  struct Source {
    int socket = -1;  // Listening and non-blocking. It must outlive the acceptor.
    // Holds each connection back until there is something to read, so that a silent client occupies
    // no thread. One that stays silent for too long, or in too large a crowd, is closed.
    bool await_request = false;
    // Gets each connection, non-blocking, on the acceptor's thread. It must not wait.
    std::function<void(UniqueFd)> serve;
  };

  static absl::StatusOr<std::unique_ptr<Acceptor>> Start(std::vector<Source> sources);
  ~Acceptor();

 private:
  struct Silent {
    UniqueFd connection;
    const Source* source;
    absl::Time deadline;
  };

  Acceptor(std::vector<Source> sources, UniqueFd stop);
  void Run();
  std::vector<pollfd> Poll();
  void ServeReadable(const pollfd* events);
  void Accept(const Source& source);

  const std::vector<Source> sources_;
  const UniqueFd stop_;
  const SteadyClock clock_;
  std::deque<Silent> silent_;  // The oldest first.
  absl::Time paused_until_ = absl::InfinitePast();
  bool failing_ = false;
  std::thread thread_;
};

}  // namespace kvloft
