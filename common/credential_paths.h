// How a caller proves who it is, and checks whom it has reached.
#pragma once

#include <string>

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

}  // namespace kvloft
