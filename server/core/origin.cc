#include "server/core/origin.h"

#include <cstring>

#include "common/id.h"

namespace kvloft {

NameTag TagOf(absl::string_view name) {
  NameTag tag = 0;
  std::memcpy(&tag, DigestIdBytes(name).data(), sizeof tag);
  return tag | 1;
}

}  // namespace kvloft
