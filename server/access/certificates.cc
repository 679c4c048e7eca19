#include "server/access/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/credentials.h"
#include "common/status.h"

namespace kvloft {
namespace {

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
using PrivateKey = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

// Without this callback, OpenSSL would prompt for a password on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

Bio Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

Certificate NextCertificate(const Bio& reader) {
  return {PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr), X509_free};
}

// Checks that the file is complete, because gRPC would accept the leading certificates of a
// truncated one.
absl::StatusOr<std::string> ReadCertificateFile(const char* key, const std::string& path) {
  absl::StatusOr<std::string> text = ReadCredentialFile(path);
  if (!text.ok()) return WithContext(key, text.status());
  const Bio reader = Reader(*text);
  ERR_clear_error();
  int count = 0;
  while (NextCertificate(reader) != nullptr) ++count;
  const bool read_all = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  const absl::string_view trimmed = absl::StripAsciiWhitespace(*text);
  const absl::string_view last_line = trimmed.substr(trimmed.rfind('\n') + 1);
  if (count > 0 && read_all && absl::StartsWith(last_line, "-----END ")) return text;
  return InvalidArgument(key, ": ", path, " is not whole certificates; name a PEM file");
}

}  // namespace

absl::StatusOr<Certificates> ReadCertificates(const AccessOptions& options) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  Certificates files;
  KVLOFT_ASSIGN_OR_RETURN(files.chain, ReadCertificateFile("tls-cert", options.tls_cert));
  absl::StatusOr<std::string> key_text = ReadCredentialFile(options.tls_key);
  if (!key_text.ok()) return WithContext("tls-key", key_text.status());
  files.key = *std::move(key_text);
  const PrivateKey key(
      PEM_read_bio_PrivateKey(Reader(files.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) {
    return InvalidArgument("tls-key: ", options.tls_key,
                           " is not a private key; name a PEM file without a password");
  }
  if (X509_check_private_key(NextCertificate(Reader(files.chain)).get(), key.get()) != 1) {
    return InvalidArgument("tls-key: ", options.tls_key, " is not the key of the first ",
                           "certificate in ", options.tls_cert, "; name a pair");
  }
  if (!options.tls_client_ca.empty()) {
    KVLOFT_ASSIGN_OR_RETURN(files.client_ca,
                            ReadCertificateFile("tls-client-ca", options.tls_client_ca));
  }
  return files;
}

}  // namespace kvloft
