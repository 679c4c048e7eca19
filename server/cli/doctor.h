// `kvloft doctor`: checks what this machine can do for the daemon.
#pragma once

#include <functional>

namespace CLI {
class App;
}  // namespace CLI

namespace kvloft {

// If the subcommand is chosen, parsing sets `run`, which returns the exit status.
void AddDoctorCommand(CLI::App& app, std::function<int()>& run);

}  // namespace kvloft
