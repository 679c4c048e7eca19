// How a caller proves who it is, and checks whom it has reached. grpc_credentials.h applies them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/clock.h"
#include "common/mutex.h"

namespace kvloft {

// Paths of files, but for the name. Each may be empty. A Unix socket uses only the token.
struct Credentials {
  // Turns TLS on: the authorities that may vouch for the daemon, as PEM.
  std::string tls_ca;
  // For mutual TLS.
  std::string tls_cert;
  std::string tls_key;
  // The name in the daemon's certificate, if it is not the host in the address.
  std::string tls_server_name;
  // Its first token is sent with each call.
  std::string token_file;
};

// Fills each empty field from the environment: tls_ca from $KVLOFT_TLS_CA, and so on.
Credentials WithEnvironment(Credentials credentials);

// InvalidArgument unless the fields fit together and their files can be read.
absl::Status CheckCredentials(const Credentials& credentials);

// A regular file of at most 1 MiB. Every error is InvalidArgument.
absl::StatusOr<std::string> ReadCredentialFile(const std::string& path);

// One token a line, without empty lines and those that start with '#'. No error quotes a token.
absl::StatusOr<std::vector<std::string>> ParseTokens(absl::string_view text);

// The token that a caller sends. Any thread may call it.
class TokenSource {
 public:
  // `path` may be empty, and then so is the token.
  explicit TokenSource(std::string path) : path_(std::move(path)) {}

  // Reads the file at most once a second, and keeps the last token while the file has none.
  std::string Current();

 private:
  const std::string path_;
  const SteadyClock clock_;
  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_read_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace kvloft
