#include "client/cpp/internal/watchdog.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

namespace kvloft::client::internal {

Watchdog::Watch::Watch(Watchdog& watchdog, std::shared_ptr<const UniqueFd> socket,
                       Deadline deadline)
    : watchdog_(watchdog), socket_(std::move(socket)), deadline_(deadline) {
  MutexLock lock(watchdog_.mutex_);
  if (socket_ != nullptr) watchdog_.watches_.insert(this);
}

Watchdog::Watch::~Watch() {
  MutexLock lock(watchdog_.mutex_);
  watchdog_.watches_.erase(this);
}

void Watchdog::Sweep() {
  MutexLock lock(mutex_);
  for (const Watch* watch : watches_) {
    pollfd socket{.fd = watch->socket_->get(), .events = POLLOUT};
    if (watch->deadline_.passed() && poll(&socket, 1, 0) == 0) shutdown(socket.fd, SHUT_RDWR);
  }
}

void Watchdog::ShutDownAll() {
  MutexLock lock(mutex_);
  for (const Watch* watch : watches_) shutdown(watch->socket_->get(), SHUT_RDWR);
}

}  // namespace kvloft::client::internal
