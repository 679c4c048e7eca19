// Blocking HTTP calls over connections that are kept for the next. Any thread may call it, and each
// call under way has a connection of its own.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/mapping.h"
#include "common/mutex.h"
#include "common/size.h"
#include "server/tiers/s3/sigv4.h"

namespace kvloft {

struct Endpoint {
  // Takes http[s]://HOST[:PORT]. An error does not quote `text`, which may hold a password.
  static absl::StatusOr<Endpoint> Parse(absl::string_view text);
  std::string Url() const;

  bool tls = true;
  std::string host;  // With its port, unless that is the scheme's own.
};

struct HttpRequest {
  std::string method;
  Endpoint endpoint;
  std::string target;  // The path and the query, encoded.
  Fields headers;
  absl::Span<const ConstBytes> body;
  // Takes the body of a success, if it is given.
  absl::Span<const Bytes> into;
  uint64_t max_text_bytes = 64 * kKiB;
  // How long it may be that no byte moves.
  absl::Duration stall_limit;
};

struct HttpReply {
  bool succeeded() const { return status / 100 == 2; }

  int status = 0;
  std::string text;           // The body, unless it went into the request's spans.
  uint64_t filled_bytes = 0;  // Of those spans.
  std::optional<absl::Time> date;
  std::string bucket_region;
  bool delete_marker = false;
};

class HttpClient {
 public:
  // `ca_file` holds the authorities to trust, in place of the system's. It may be empty.
  explicit HttpClient(std::string ca_file);

  // DeadlineExceeded after a stall, PermissionDenied for a certificate that is not trusted, and
  // Unavailable for any other failure to get a whole reply within its bounds. Follows no redirect.
  absl::StatusOr<HttpReply> Call(const HttpRequest& request);

 private:
  struct Close {
    void operator()(void* handle) const;
  };
  using Connection = std::unique_ptr<void, Close>;

  Connection Take();
  void Return(Connection connection);

  const std::string ca_file_;
  Mutex mutex_;
  std::vector<Connection> idle_ ABSL_GUARDED_BY(mutex_);  // The warmest last.
};

}  // namespace kvloft
