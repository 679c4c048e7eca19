// Reads and checks the files of a caller's credentials. grpc_credentials.h applies them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/clock.h"
#include "common/credential_paths.h"
#include "common/mutex.h"

namespace kvloft {

// Fills each empty field from the environment: tls_ca from $KVLOFT_TLS_CA, and so on.
Credentials WithEnvironment(Credentials credentials);

// InvalidArgument unless the fields fit together and their files can be read.
absl::Status CheckCredentials(const Credentials& credentials);

// The file of the system's authorities where it is not at Debian's path, which is built into the
// libcurl of our packages. Otherwise empty.
std::string SystemCaFile();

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
