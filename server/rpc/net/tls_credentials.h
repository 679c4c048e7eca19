// TLS for gRPC's listeners, with certificates that may change.
//
// gRPC's own file watcher takes a half-written file, and then fails every handshake.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/access/keyring.h"

namespace kvloft {

// For one listener. Each handshake uses the keyring's certificates as they are then, and without
// any there is no TLS. The result and `keyring` must outlive the server.
std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const Keyring& keyring);

}  // namespace kvloft
