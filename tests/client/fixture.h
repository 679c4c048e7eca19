// A client of a real daemon, with chunks whose bytes follow from their keys.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cpp/client.h"
#include "common/mapping.h"
#include "tests/support/daemon_process.h"

namespace kvloft::client {

inline constexpr uint64_t kChunkBytes = 16384;
inline constexpr absl::Duration kPatient = absl::Seconds(20);
inline constexpr std::byte kReused{0xEE};

inline std::vector<Key> Chain(absl::string_view name, size_t count) {
  std::vector<Key> keys(count);
  for (size_t i = 0; i < count; ++i) keys[i] = Key::Digest(absl::StrCat(name, i));
  return keys;
}

inline std::string Content(const Key& key, size_t size_bytes = kChunkBytes) {
  std::seed_seq seed(key.bytes.begin(), key.bytes.end());
  std::string period(std::min<size_t>(size_bytes, 4099), '\0');
  std::ranges::generate(period, std::minstd_rand(seed));
  while (period.size() < size_bytes) period += period;
  return period.substr(0, size_bytes);
}

inline absl::string_view Text(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline void Write(absl::string_view text, Bytes bytes) {
  std::memcpy(bytes.data(), text.data(), bytes.size());
}

inline void Reuse(Bytes bytes) {
  std::memset(bytes.data(), static_cast<int>(kReused), bytes.size());
}

inline bool IsAsReused(ConstBytes bytes) {
  return bytes[0] == kReused && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

inline std::vector<int32_t> Ids(int32_t first, size_t count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Transfer StoreChain(const Cache& cache, const HostBuffer& buffer,
                           const std::vector<Key>& keys, StoreOptions options = {}) {
  for (size_t i = 0; i < keys.size(); ++i) Write(Content(keys[i], buffer[i].size()), buffer[i]);
  return cache.Store(keys, buffer, {Ids(0, keys.size())}, std::move(options));
}

// How many chunks arrive. A wrong one fails the test.
inline uint32_t LoadChain(const Cache& cache, const HostBuffer& buffer,
                          const std::vector<Key>& keys) {
  const Hit hit = Must(cache.Lookup(keys));
  for (uint32_t i = 0; i < hit.count(); ++i) Reuse(buffer[i]);
  const uint32_t arrived = Must(hit.Load(buffer, {Ids(0, hit.count())}).Wait());
  for (uint32_t i = 0; i < arrived; ++i) {
    EXPECT_TRUE(Text(buffer[i]) == Content(keys[i], buffer[i].size())) << "chunk " << i;
  }
  return arrived;
}

// Whether the daemon's status comes to have this value in its first field of that name.
inline bool StatusBecomes(const Client& client, absl::string_view field, uint64_t value) {
  const std::string name = absl::StrCat("\"", field, "\":");
  return Eventually([&] {
    const std::string json = Must(client.StatusJson());
    return std::stoull(json.substr(json.find(name) + name.size())) == value;
  });
}

class ClientFixture : public testing::Test {
 protected:
  explicit ClientFixture(DaemonOptions options = {}) : daemon_(std::move(options)) {}

  Client Connect(absl::Duration timeout = kPatient) const {
    return Must(Client::Connect(daemon_.address(), {.timeout = timeout}));
  }

  DaemonProcess daemon_;
  const Client client_ = Connect();
  const Cache cache_ = Must(client_.Open("model", kChunkBytes, 4));
  const HostBuffer buffer_ = Must(cache_.CreateHostBuffer(16));
  const std::vector<Key> keys_ = Chain("prompt", 8);
};

}  // namespace kvloft::client
