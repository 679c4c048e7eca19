#include "server/access/keyring.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "common/credentials.h"
#include "common/log.h"
#include "common/status.h"

namespace kvloft {
namespace {

// The limit for each tenant. Every call is compared with all tokens.
constexpr size_t kMaxTokens = 64;

std::string TokenFileLabel(const TenantOptions& tenant) {
  return absl::StrCat("tenant '", tenant.name, "': token-file");
}

// A last line without a newline may be a truncated token, or may come from a tool that writes no
// final newline. We take it as truncated if it is shorter than every token in use.
absl::StatusOr<std::vector<std::string>> ReadWholeTokens(const std::string& path,
                                                         size_t shortest_bytes) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
  absl::StatusOr<std::vector<std::string>> tokens = ParseTokens(text);
  if (!tokens.ok()) return WithContext(path, tokens.status());
  if (tokens->size() > kMaxTokens) {
    return InvalidArgument(path, " has more than ", kMaxTokens, " tokens; remove some");
  }
  if (!absl::EndsWith(text, "\n") && (tokens->empty() || tokens->back().size() < shortest_bytes)) {
    return InvalidArgument(path, " is empty or cut short; end it with a whole line");
  }
  return tokens;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Keyring>> Keyring::Open(AccessOptions options) {
  std::unique_ptr<Keyring> keyring(new Keyring(std::move(options)));
  KVLOFT_RETURN_IF_ERROR(keyring->LoadCertificates().status());
  for (size_t tenant = 0; tenant < keyring->options_.tenants.size(); ++tenant) {
    KVLOFT_RETURN_IF_ERROR(keyring->LoadTokens(tenant).status());
  }
  KVLOFT_RETURN_IF_ERROR(keyring->CheckTokensDiffer());
  return keyring;
}

Keyring::Keyring(AccessOptions options)
    : options_(std::move(options)),
      problems_(options_.tenants.size() + 1),
      tokens_(options_.tenants.size()) {}

void Keyring::Reload() {
  for (size_t i = 0; i < problems_.size(); ++i) {
    const bool of_tenant = i < options_.tenants.size();
    const absl::StatusOr<bool> changed = of_tenant ? LoadTokens(i) : LoadCertificates();
    if (std::exchange(problems_[i], changed.status()) != changed.status() && !changed.ok()) {
      LogWarning(changed.status().message(), ". Until then its earlier content stays in use");
    }
    if (!changed.value_or(false)) continue;
    LogInfo(of_tenant ? TokenFileLabel(options_.tenants[i]) : "the certificates", " reloaded");
    if (const absl::Status shared = CheckTokensDiffer(); !shared.ok()) LogWarning(shared.message());
  }
}

std::shared_ptr<const Certificates> Keyring::certificates() const {
  MutexLock lock(mutex_);
  return certificates_;
}

const TenantOptions* Keyring::TenantOf(absl::string_view token) const {
  const IdBytes given = DigestIdBytes(token);
  const TenantOptions* found = nullptr;
  int owners = 0;
  MutexLock lock(mutex_);
  for (size_t tenant = 0; tenant < tokens_.size(); ++tenant) {
    bool owns = false;
    for (const IdBytes& digest : tokens_[tenant].digests) {
      owns |= CRYPTO_memcmp(digest.data(), given.data(), given.size()) == 0;
    }
    owners += owns ? 1 : 0;
    if (owns) found = &options_.tenants[tenant];
  }
  return owners == 1 ? found : nullptr;
}

absl::StatusOr<bool> Keyring::LoadCertificates() {
  if (options_.tls_cert.empty()) return false;
  KVLOFT_ASSIGN_OR_RETURN(Certificates files, ReadCertificates(options_));
  MutexLock lock(mutex_);
  if (certificates_ != nullptr && *certificates_ == files) return false;
  certificates_ = std::make_shared<const Certificates>(std::move(files));
  return true;
}

absl::StatusOr<bool> Keyring::LoadTokens(size_t tenant) {
  const TenantOptions& options = options_.tenants[tenant];
  if (options.token_file.empty()) return false;
  mutex_.Lock();
  const size_t shortest_bytes = tokens_[tenant].shortest_bytes;
  mutex_.Unlock();
  const auto lines = ReadWholeTokens(options.token_file, shortest_bytes);
  if (!lines.ok()) return WithContext(TokenFileLabel(options), lines.status());
  Tokens tokens{.shortest_bytes = lines->empty() ? shortest_bytes : lines->front().size()};
  for (const std::string& token : *lines) {
    tokens.digests.push_back(DigestIdBytes(token));
    tokens.shortest_bytes = std::min(tokens.shortest_bytes, token.size());
  }
  MutexLock lock(mutex_);
  return std::exchange(tokens_[tenant], tokens).digests != tokens.digests;
}

absl::Status Keyring::CheckTokensDiffer() const {
  std::map<IdBytes, size_t> owners;
  MutexLock lock(mutex_);
  for (size_t tenant = 0; tenant < tokens_.size(); ++tenant) {
    for (const IdBytes& digest : tokens_[tenant].digests) {
      const size_t first = owners.emplace(digest, tenant).first->second;
      if (first == tenant) continue;
      return InvalidArgument(TokenFileLabel(options_.tenants[tenant]), ": tenant '",
                             options_.tenants[first].name,
                             "' has the same token, so neither can use it; give each its own");
    }
  }
  return absl::OkStatus();
}

}  // namespace kvloft
