// TLS credentials for gRPC's listeners, with certificates that can be replaced while it runs.
//
// gRPC's own file watcher is not used, because it accepts a half-written file and then fails every
// handshake.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/access/keyring.h"

namespace kvloft {

// Returns the credentials for one listener. Each handshake uses the keyring's current certificates,
// and a keyring without any gives plain TCP. The result and `keyring` must outlive the server.
std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const Keyring& keyring);

}  // namespace kvloft
