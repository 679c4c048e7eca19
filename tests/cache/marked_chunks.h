// A client whose chunks are filled with a word, and a search for that word in a node's files.
#pragma once

#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/cache/node.h"

namespace kvloft {

class Marker {
 public:
  Marker(Node& node, const std::string& tenant, const std::string& name,
         uint64_t chunk_bytes = kChunkBytes)
      : node_(node), spec_(PlainModel(name, chunk_bytes)), word_("<" + tenant + "/" + name + ">") {
    spec_.tenant = tenant;
  }

  NamespaceSpec& spec() { return spec_; }

  TransferResult Put(const std::vector<Key>& keys) {
    std::string chunks = Filled(keys.size());
    return Await([&](TransferDone done) {
      node_.cache->StoreInline(Open(), keys, 0, BytesIn(chunks), std::move(done), spec_.tenant);
    });
  }

  LookupResult Lookup(const std::vector<Key>& keys) {
    return Must(
        node_.cache->Lookup({.namespace_id = Open(), .keys = keys, .tenant = spec_.tenant}));
  }

  // Checks every byte.
  TransferResult Load(const LookupResult& hit) {
    if (!hit.lease) return {};
    std::string chunks(hit.count * spec_.groups[0].chunk_bytes, '\0');
    TransferResult result = Await([&](TransferDone done) {
      node_.cache->LoadInline(*hit.lease, 0, BytesIn(chunks), absl::InfiniteDuration(),
                              std::move(done), spec_.tenant);
    });
    EXPECT_TRUE(chunks.starts_with(Filled(result.count)));
    return result;
  }

  uint32_t Get(const std::vector<Key>& keys) { return Load(Lookup(keys)).count; }

  // The levels in some file of which the word is.
  std::vector<size_t> Traces() const {
    std::vector<size_t> levels;
    for (size_t level = 0; level <= node_.disk_chunks.size(); ++level) {
      std::string bytes;
      for (const auto& entry : std::filesystem::directory_iterator(node_.FileOf(level, ""))) {
        std::ifstream file(entry.path(), std::ios::binary);
        bytes.append(std::istreambuf_iterator<char>(file), {});
      }
      if (bytes.find(word_) != std::string::npos) levels.push_back(level);
    }
    return levels;
  }

 private:
  static Bytes BytesIn(std::string& text) {
    return {reinterpret_cast<std::byte*>(text.data()), text.size()};
  }

  template <typename Start>
  static TransferResult Await(Start start) {
    const auto promise = std::make_shared<std::promise<absl::StatusOr<TransferResult>>>();
    start([promise](absl::StatusOr<TransferResult> result) {
      promise->set_value(std::move(result));
    });
    return Must(promise->get_future().get());
  }

  NamespaceId Open() { return Must(node_.cache->OpenNamespace(spec_)); }

  std::string Filled(size_t count) const {
    std::string chunk;
    while (chunk.size() < spec_.groups[0].chunk_bytes) chunk += word_;
    chunk.resize(spec_.groups[0].chunk_bytes);
    std::string chunks;
    for (size_t i = 0; i < count; ++i) chunks += chunk;
    return chunks;
  }

  Node& node_;
  NamespaceSpec spec_;
  const std::string word_;
};

}  // namespace kvloft
