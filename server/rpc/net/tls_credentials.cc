#include "server/rpc/net/tls_credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <string>
#include <utility>

#include "common/mutex.h"

namespace kvloft {
namespace {

class ReloadingTls final : public grpc::ServerCredentials {
 public:
  explicit ReloadingTls(const Keyring& keyring) : keyring_(keyring) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const grpc_ssl_client_certificate_request_type of_clients =
        keyring_.certificates()->client_ca.empty()
            ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(of_clients, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  // gRPC calls this at start-up and before each handshake.
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* context, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadingTls*>(context);
    MutexLock lock(self.mutex_);
    const std::shared_ptr<const Certificates> now = self.keyring_.certificates();
    if (std::exchange(self.given_, now) == now) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair{now->key.c_str(), now->chain.c_str()};
    // gRPC requires a list of certificate authorities even when it asks no client for a
    // certificate.
    const std::string& authorities = now->client_ca.empty() ? now->chain : now->client_ca;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Keyring& keyring_;
  Mutex mutex_{LockRank::kFrontEnd};
  std::shared_ptr<const Certificates> given_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const Keyring& keyring) {
  if (keyring.certificates() == nullptr) return grpc::InsecureServerCredentials();
  return std::make_shared<ReloadingTls>(keyring);
}

}  // namespace kvloft
