// Credentials on an outgoing gRPC channel. Only a header, so that this library links no gRPC.
#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <string>

#include "common/credentials.h"
#include "common/status.h"

namespace kvloft {

// To HOST:PORT, with TLS if the credentials ask for it. It reads their files, so a new channel has
// the certificates as they are now.
inline absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenTcpChannel(
    const std::string& target, const Credentials& credentials, grpc::ChannelArguments arguments) {
  if (credentials.tls_ca.empty()) {
    return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
  }
  grpc::SslCredentialsOptions tls;
  KVLOFT_ASSIGN_OR_RETURN(tls.pem_root_certs, ReadCredentialFile(credentials.tls_ca));
  // gRPC would trust the system's authorities in their place.
  if (tls.pem_root_certs.empty()) return InvalidArgument(credentials.tls_ca, " is empty");
  if (!credentials.tls_cert.empty()) {
    KVLOFT_ASSIGN_OR_RETURN(tls.pem_cert_chain, ReadCredentialFile(credentials.tls_cert));
    KVLOFT_ASSIGN_OR_RETURN(tls.pem_private_key, ReadCredentialFile(credentials.tls_key));
    // gRPC would abort.
    if (tls.pem_cert_chain.empty() || tls.pem_private_key.empty()) {
      return InvalidArgument(credentials.tls_cert, " or ", credentials.tls_key, " is empty");
    }
  }
  if (!credentials.tls_server_name.empty()) {
    arguments.SetSslTargetNameOverride(credentials.tls_server_name);
  }
  return grpc::CreateCustomChannel(target, grpc::SslCredentials(tls), arguments);
}

inline void AddToken(TokenSource& source, grpc::ClientContext& context) {
  const std::string token = source.Current();
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
}

}  // namespace kvloft
