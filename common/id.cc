#include "common/id.h"

#include <openssl/sha.h>
#include <sys/random.h>

#include <cerrno>
#include <cstdlib>

namespace kvloft {

IdBytes RandomIdBytes() {
  IdBytes bytes;
  while (getrandom(bytes.data(), bytes.size(), 0) != static_cast<ssize_t>(bytes.size())) {
    if (errno != EINTR) std::abort();  // A guessable token is worse than no daemon.
  }
  return bytes;
}

IdBytes DigestIdBytes(absl::string_view data) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(data.data()), data.size(), digest.data());
  IdBytes bytes;
  std::memcpy(bytes.data(), digest.data(), bytes.size());
  return bytes;
}

}  // namespace kvloft
