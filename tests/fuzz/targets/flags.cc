// The flags of `kvloft serve`, one on each line: "memory 64GiB", "tier type=disk,path=/mnt/a".

#include <utility>

#include "absl/strings/str_split.h"
#include "tests/fuzz/settings_check.h"

namespace kvloft::fuzz {
namespace {

bool Run(absl::string_view input) {
  static const std::vector<ListKey> lists = ListKeys();
  Settings flags;
  for (const absl::string_view line : absl::StrSplit(input, '\n')) {
    const std::pair<std::string, std::string> flag = absl::StrSplit(line, absl::MaxSplits(' ', 1));
    const auto list = std::ranges::find(lists, flag.first, &ListKey::item);
    if (list == lists.end()) {
      flags.settings.push_back({.key = flag.first, .values = {flag.second}});
      continue;
    }
    absl::StatusOr<ItemSettings> item = ParseItemText(*list, flag.second, "");
    if (!item.ok()) return Refused(item.status());
    flags.lists[list->name].push_back(*std::move(item));
  }
  return CheckSettings({}, flags);
}

std::vector<std::string> Seeds() {
  return {
      "listen unix:///run/a.sock\nmetrics off\nmemory 64GiB\npolicy lru\nthreads 4",
      "memory-path /dev/shm/with a space after it ",
      "memory-path /dev/shm/a\ntier type=disk,path=/mnt/a,path=/mnt/b,size=7TB,io=threads",
      "tier type=disk,path=/a,name=one,timeout=2s\ntier type=disk,path=/b,read_only=true",
      "tier type=fs,path=/mnt/fs,size=3TiB,poll=250ms,admit=all,write-budget=1TB",
      "tier type=s3,url=s3://bucket/a,endpoint=http://127.0.0.1:9000,size=1TB,region=r,profile=p",
      "tier type=peer,address=peers:7464,address=[::1]:1,lookup-timeout=5ms,token-file=/t",
      "ttl 24h\ntenant name=a,user=1000,group=7,quota=25%,quota=memory:8GiB,ttl=1h,admin=true",
      ("listen 0.0.0.0:7464\ntls-cert /c\ntls-key /k\ntls-client-ca /a\nsocket-mode 600\n"
       "tenant name=b,certificate=b.example,token-file=/t,peer=true")};
}

const bool registered = Register({"flags", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
