#include "tests/endurance/conversation.h"

#include <cstring>
#include <numeric>

#include "common/mapping.h"
#include "common/status.h"

namespace kvloft {
namespace {

// `chunk_bytes` is a multiple of 8.
std::string BytesOf(const Conversation& conversation, uint32_t position, size_t chunk_bytes) {
  std::string bytes(chunk_bytes, '\0');
  uint64_t word = (conversation.number << 8 | position) * 0x9e3779b97f4a7c15 + chunk_bytes;
  for (size_t at = 0; at < chunk_bytes; at += sizeof word, word += 0xd1342543de82ef95) {
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  return bytes;
}

absl::Status Check(const Conversation& conversation, uint32_t position, const void* found,
                   size_t chunk_bytes) {
  if (std::memcmp(found, BytesOf(conversation, position, chunk_bytes).data(), chunk_bytes) == 0) {
    return absl::OkStatus();
  }
  return absl::DataLossError(
      absl::StrCat("wrong bytes in chunk ", position, " of conversation ", conversation.number));
}

client::Blocks Slots(uint32_t start, uint32_t end) {
  std::vector<int32_t> slots(end - start);
  std::iota(slots.begin(), slots.end(), start);
  return {slots};
}

}  // namespace

std::vector<Key> Conversation::Keys() const {
  std::vector<Key> keys(chunks);
  for (uint32_t i = 0; i < chunks; ++i) keys[i] = Key::Digest(absl::StrCat(number, "/", i));
  return keys;
}

absl::StatusOr<Engine> Engine::Connect(const std::string& address, uint64_t chunk_bytes,
                                       uint32_t max_chunks) {
  // So long that on the busiest machine only a hang runs into it.
  KVLOFT_ASSIGN_OR_RETURN(client::Client client,
                          client::Client::Connect(address, {.timeout = absl::Seconds(30)}));
  KVLOFT_ASSIGN_OR_RETURN(client::Cache cache, client.Open("model", chunk_bytes, 16));
  KVLOFT_ASSIGN_OR_RETURN(client::HostBuffer buffer, cache.CreateHostBuffer(max_chunks));
  return Engine(std::move(client), std::move(cache), std::move(buffer));
}

client::Transfer Engine::Store(const Conversation& conversation, uint32_t start) const {
  for (uint32_t i = start; i < conversation.chunks; ++i) {
    const Bytes slot = buffer_[i];
    std::memcpy(slot.data(), BytesOf(conversation, i, slot.size()).data(), slot.size());
  }
  return cache_.Store(conversation.Keys(), buffer_, Slots(start, conversation.chunks),
                      {.start = start});
}

client::Transfer Engine::Load(const client::Hit& hit) const {
  Scribble();
  return hit.Load(buffer_, Slots(0, hit.count()));
}

absl::Status Engine::CheckLoaded(const Conversation& conversation, uint32_t chunks) const {
  for (uint32_t i = 0; i < chunks; ++i) {
    KVLOFT_RETURN_IF_ERROR(Check(conversation, i, buffer_[i].data(), buffer_[i].size()));
  }
  return absl::OkStatus();
}

void Engine::Scribble() const {
  for (uint32_t i = 0; i < buffer_.slots(); ++i)
    std::memset(buffer_[i].data(), 0, buffer_[i].size());
}

absl::StatusOr<uint32_t> Engine::Restore(const Conversation& conversation) const {
  KVLOFT_ASSIGN_OR_RETURN(const client::Hit hit, cache_.Lookup(conversation.Keys()));
  if (hit.count() == 0) return 0;
  KVLOFT_ASSIGN_OR_RETURN(const uint32_t arrived, Load(hit).Wait());
  KVLOFT_RETURN_IF_ERROR(CheckLoaded(conversation, arrived));
  return arrived;
}

absl::StatusOr<uint32_t> Engine::Get(const Conversation& conversation) const {
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<std::string> chunks, cache_.Get(conversation.Keys()));
  for (uint32_t i = 0; i < chunks.size(); ++i) {
    if (chunks[i].size() != buffer_[0].size())
      return absl::DataLossError("a chunk of another size");
    KVLOFT_RETURN_IF_ERROR(Check(conversation, i, chunks[i].data(), chunks[i].size()));
  }
  return chunks.size();
}

absl::StatusOr<uint32_t> Engine::Put(const Conversation& conversation) const {
  std::vector<std::string> chunks(conversation.chunks);
  for (uint32_t i = 0; i < chunks.size(); ++i) {
    chunks[i] = BytesOf(conversation, i, buffer_[0].size());
  }
  return cache_.Put(conversation.Keys(), chunks);
}

}  // namespace kvloft
