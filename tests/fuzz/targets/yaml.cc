// The file of `kvloft serve --config`.

#include "tests/fuzz/settings_check.h"

namespace kvloft::fuzz {
namespace {

bool Run(absl::string_view input) {
  const absl::StatusOr<Settings> file = ParseYamlSettings(std::string(input), "kvloft.yaml");
  return file.ok() ? CheckSettings(*file, {}) : Refused(file.status());
}

std::vector<std::string> Seeds() {
  return {"listen: [unix:///run/a.sock, '127.0.0.1:7464']\nmetrics: off\nmemory: 64GiB\n",
          ("policy: arc\ntiers:\n  - type: disk\n    paths: [/mnt/a, /mnt/b]\n    size: &s 7TB\n"
           "  - {type: disk, path: /c, size: *s, read_only: true}\n"),
          "tenants: [{name: a, user: &u [1, 2]}, {name: b, group: *u}]\n",
          "---\nthreads: 2\ntier: type=disk,path=/mnt/a\n",
          ("ttl: 7d\ntenants:\n  - name: a\n    user: [1, 2]\n    quota: [25%, 'memory:1GiB']\n"
           "  - {name: b, token-file: /t, ttl: 1h}\nallow-insecure: true\n")};
}

const bool registered = Register({"yaml", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
