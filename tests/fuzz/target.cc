#include "tests/fuzz/target.h"

#include <filesystem>

#include "common/log.h"

namespace kvloft {

// In place of common/log.cc: most inputs would log a warning.
void WriteLog(LogLevel /*level*/, absl::string_view /*message*/) {}

const std::string& fuzz::ScratchFolder() {
  struct Folder {
    Folder() { Require(mkdtemp(path.data()) != nullptr, "a scratch folder can be made"); }
    ~Folder() { std::filesystem::remove_all(path); }
    std::string path = "/dev/shm/kvloft-fuzz-XXXXXX";
  };
  static Folder folder;
  return folder.path;
}

}  // namespace kvloft
