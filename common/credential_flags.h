// The flags of a command that calls a daemon. Each sets the variable that WithEnvironment reads, so
// that every connection of the command has it. Parse them before the process has threads.
#pragma once

#include <cstdlib>
#include <string>

namespace kvloft {

// `command` is a CLI::App.
template <typename App>
void AddCredentialFlags(App& command) {
  const auto add = [&command](const char* flag, const char* value, const char* variable,
                              const std::string& meaning) {
    const auto set = [variable](const std::string& text) { setenv(variable, text.c_str(), 1); };
    command
        .template add_option_function<std::string>(flag, set,
                                                   meaning + " (default: $" + variable + ")")
        ->option_text(value);
  };
  add("--token-file", "FILE", "KVLOFT_TOKEN_FILE", "Has the tenant's token");
  add("--tls-ca", "FILE", "KVLOFT_TLS_CA", "Who vouches for the daemon; turns TLS on");
  add("--tls-cert", "FILE", "KVLOFT_TLS_CERT", "This client's certificate, for mutual TLS");
  add("--tls-key", "FILE", "KVLOFT_TLS_KEY", "Its private key");
  add("--tls-server-name", "NAME", "KVLOFT_TLS_SERVER_NAME",
      "In the daemon's certificate, if it is not the host");
}

}  // namespace kvloft
