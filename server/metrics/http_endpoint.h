// Serves /metrics, /healthz and /readyz on threads of its own. Any thread may call it.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "server/cache/model/stats.h"

struct mg_connection;
struct mg_context;

namespace kvloft {

class HttpEndpoint {
 public:
  using ReadStats = std::function<CacheStats()>;

  // `address` is HOST:PORT, where port 0 means any free port. Returns AlreadyExists if the port is
  // taken, and InvalidArgument if this machine cannot listen there. The endpoint starts out healthy
  // but not ready.
  static absl::StatusOr<std::unique_ptr<HttpEndpoint>> Start(const std::string& address);
  // It takes up to 2 s, which is civetweb's polling interval.
  ~HttpEndpoint();

  // Returns the address with the port that was actually bound.
  const std::string& address() const { return address_; }

  void SetReady(ReadStats read_stats);
  // Once this returns, `read_stats` is no longer called.
  void SetNotReady() { SetReady(nullptr); }
  // While `health` is an error, /healthz fails with its message.
  void SetHealth(const absl::Status& health);

 private:
  struct Response {
    int code;
    std::string body;
  };

  HttpEndpoint() = default;
  static int OnRequest(mg_connection* connection);
  Response Respond(const std::string& path);

  Mutex mutex_{LockRank::kFrontEnd};
  ReadStats read_stats_ ABSL_GUARDED_BY(mutex_);
  // These are not under `mutex_`, so that a slow /metrics does not delay a probe.
  std::atomic<bool> ready_ = false;
  Mutex health_mutex_;
  absl::Status health_ ABSL_GUARDED_BY(health_mutex_);
  std::string address_;
  mg_context* context_ = nullptr;
};

}  // namespace kvloft
