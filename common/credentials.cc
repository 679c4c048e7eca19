#include "common/credentials.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/file_io.h"
#include "common/size.h"
#include "common/status.h"
#include "common/unique_fd.h"

namespace kvloft {
namespace {

constexpr uint64_t kMaxFileBytes = kMiB;
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;  // gRPC takes 8 KiB of headers.
constexpr absl::Duration kRereadInterval = absl::Seconds(1);

void Fill(std::string& field, const char* variable) {
  const char* value = std::getenv(variable);
  if (field.empty() && value != nullptr) field = value;
}

absl::StatusOr<std::string> ReadFirstToken(const std::string& path) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  const absl::StatusOr<std::vector<std::string>> tokens = ParseTokens(text);
  if (!tokens.ok()) return WithContext(path, tokens.status());
  if (tokens->empty()) return InvalidArgument(path, " has no token; write one on a line");
  return tokens->front();
}

}  // namespace

Credentials WithEnvironment(Credentials credentials) {
  Fill(credentials.tls_ca, "KVLOFT_TLS_CA");
  Fill(credentials.tls_cert, "KVLOFT_TLS_CERT");
  Fill(credentials.tls_key, "KVLOFT_TLS_KEY");
  Fill(credentials.tls_server_name, "KVLOFT_TLS_SERVER_NAME");
  Fill(credentials.token_file, "KVLOFT_TOKEN_FILE");
  return credentials;
}

std::string SystemCaFile() {
  if (access("/etc/ssl/certs/ca-certificates.crt", F_OK) == 0) return "";
  for (const char* path : {"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat, Fedora
                           "/etc/pki/tls/certs/ca-bundle.crt",                   // Their older name
                           "/etc/ssl/ca-bundle.pem",                             // SUSE
                           "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

absl::Status CheckCredentials(const Credentials& credentials) {
  if (credentials.tls_cert.empty() != credentials.tls_key.empty()) {
    return InvalidArgument("tls-cert and tls-key belong together; give both or neither");
  }
  if (credentials.tls_ca.empty() && !(credentials.tls_cert + credentials.tls_server_name).empty()) {
    return InvalidArgument("tls-ca is missing; name the authority of the daemon's certificate");
  }
  for (const std::string& path : {credentials.tls_ca, credentials.tls_cert, credentials.tls_key}) {
    if (path.empty()) continue;
    KVLOFT_ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
    if (!absl::StrContains(text, "-----END ")) {
      return InvalidArgument(path, " has no certificate or key; name a PEM file");
    }
  }
  if (credentials.token_file.empty()) return absl::OkStatus();
  return ReadFirstToken(credentials.token_file).status();
}

absl::StatusOr<std::string> ReadCredentialFile(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) {
    return InvalidArgument(ErrnoError("cannot read ", path).message(),
                           "; name a file that this user may read");
  }
  if (!S_ISREG(info.st_mode) || static_cast<uint64_t>(info.st_size) > kMaxFileBytes) {
    return InvalidArgument(path, " is not a regular file of at most ", FormatSize(kMaxFileBytes));
  }
  std::string text(info.st_size, '\0');
  const absl::Status read =
      ReadAt(file.get(), 0, {reinterpret_cast<std::byte*>(text.data()), text.size()});
  if (!read.ok()) return InvalidArgument(path, ": ", read.message());
  return text;
}

absl::StatusOr<std::vector<std::string>> ParseTokens(absl::string_view text) {
  std::vector<std::string> tokens;
  size_t number = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    if (line.size() < kMinTokenBytes || line.size() > kMaxTokenBytes ||
        !std::ranges::all_of(line, absl::ascii_isgraph)) {
      return InvalidArgument("line ", number, " is no token; a token has ", kMinTokenBytes, " to ",
                             kMaxTokenBytes, " ASCII characters and no space, as from ",
                             "'openssl rand -hex 32'");
    }
    tokens.emplace_back(line);
  }
  return tokens;
}

std::string TokenSource::Current() {
  if (path_.empty()) return "";
  const absl::Time now = clock_.Now();
  {
    MutexLock lock(mutex_);
    if (now < next_read_ && !token_.empty()) return token_;
    next_read_ = now + kRereadInterval;
  }
  absl::StatusOr<std::string> token = ReadFirstToken(path_);
  MutexLock lock(mutex_);
  if (token.ok()) token_ = *std::move(token);
  return token_;
}

}  // namespace kvloft
