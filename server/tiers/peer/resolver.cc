#include "server/tiers/peer/resolver.h"

#include <netdb.h>
#include <pthread.h>
#include <sys/socket.h>

#include <array>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/mutex.h"

namespace kvloft {
namespace {

constexpr absl::Duration kInterval = absl::Seconds(2);

// Fails with NotFound if the name has no address.
Resolver::Addresses Resolve(const std::string& host, const std::string& port, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &list); error != 0) {
    return absl::Status(error == EAI_NONAME || error == EAI_NODATA ? absl::StatusCode::kNotFound
                                                                   : absl::StatusCode::kUnavailable,
                        absl::StrCat("cannot resolve ", host, ": ", gai_strerror(error)));
  }
  std::set<std::string> addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      addresses.insert(entry->ai_family == AF_INET6 ? absl::StrCat("[", ip.data(), "]:", port)
                                                    : absl::StrCat(ip.data(), ":", port));
    }
  }
  freeaddrinfo(list);
  return addresses;
}

}  // namespace

// The resolver shares this with its thread, which may outlive it.
struct Resolver::Shared {
  void Run(const std::string& host, const std::string& port) {
    pthread_setname_np(pthread_self(), "kvloft-dns");
    while (true) {
      Addresses found = Resolve(host, port, 0);
      MutexLock lock(mutex);
      if (!current || !absl::IsUnavailable(found.status())) current = std::move(found);
      if (!closed) closing.WaitFor(mutex, kInterval);
      if (closed) return;
    }
  }

  Mutex mutex;
  CondVar closing;
  bool closed ABSL_GUARDED_BY(mutex) = false;
  std::optional<Addresses> current ABSL_GUARDED_BY(mutex);
};

Resolver::Resolver(const std::string& target) : shared_(std::make_shared<Shared>()) {
  const size_t colon = target.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(target.substr(0, colon), "["), "]"));
  const std::string port = target.substr(colon + 1);
  if (Addresses numeric = Resolve(host, port, AI_NUMERICHOST); numeric.ok()) {
    MutexLock lock(shared_->mutex);
    shared_->current = std::move(numeric);
    return;
  }
  dns_name_ = host;
  std::thread([shared = shared_, host, port] { shared->Run(host, port); }).detach();
}

Resolver::~Resolver() {
  MutexLock lock(shared_->mutex);
  shared_->closed = true;
  shared_->closing.Signal();
}

std::optional<Resolver::Addresses> Resolver::Current() const {
  MutexLock lock(shared_->mutex);
  return shared_->current;
}

}  // namespace kvloft
