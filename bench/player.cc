#include "bench/player.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <numeric>
#include <string>
#include <vector>

#include "bench/content.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

Bytes BytesOf(std::string& text) {
  return {reinterpret_cast<std::byte*>(text.data()), text.size()};
}

}  // namespace

client::Blocks FirstSlots(size_t count) {
  client::Blocks blocks(1, std::vector<int32_t>(count));
  std::iota(blocks[0].begin(), blocks[0].end(), 0);
  return blocks;
}

absl::StatusOr<Player> Player::Create(const client::Cache& cache, const PlayerOptions& options) {
  Player player(cache, options);
  if (options.shared_memory) {
    KVLOFT_ASSIGN_OR_RETURN(player.buffer_, cache.CreateHostBuffer(options.window_chunks));
  }
  return player;
}

absl::Status Player::Load(absl::Span<const Key> keys, Played& played) const {
  if (!buffer_) return LoadInline(keys, played);
  return LoadShared(keys, played, [] { return absl::OkStatus(); });
}

absl::Status Player::LoadShared(absl::Span<const Key> keys, Played& played,
                                absl::FunctionRef<absl::Status()> make_room) const {
  played = {.engine_chunks = played.engine_chunks, .wrong_chunks = played.wrong_chunks};
  const auto first = static_cast<uint32_t>(played.engine_chunks);
  const Stopwatch lookup;
  KVLOFT_ASSIGN_OR_RETURN(const client::Hit hit, cache_.Lookup(keys, {.start = first}));
  played.load_time += lookup.elapsed();
  KVLOFT_RETURN_IF_ERROR(make_room());
  for (uint32_t start = first; start < hit.count() && start == first + played.hit_chunks;
       start += options_.window_chunks) {
    const uint32_t count = std::min(options_.window_chunks, hit.count() - start);
    // The slots may still hold these very chunks, which would hide a load that copied nothing.
    std::memset((*buffer_)[0].data(), 0, count * options_.chunk_bytes);
    const Stopwatch load;
    client::Transfer transfer = hit.Load(*buffer_, FirstSlots(count), {.start = start});
    const absl::StatusOr<uint32_t> arrived = transfer.Wait();
    played.load_time += load.elapsed();
    if (client::IsStillClaimed(arrived.status()) &&
        transfer.WaitUntilBlocksFree(options_.blocks_free_timeout)) {
      return absl::UnavailableError("the daemon stopped in the middle of a load");
    }
    KVLOFT_RETURN_IF_ERROR(arrived.status());
    for (uint32_t i = 0; i < *arrived; ++i) {
      played.wrong_chunks += i >= count || !HasContent(keys[start + i], (*buffer_)[i]);
    }
    played.hit_chunks += *arrived;
  }
  return absl::OkStatus();
}

absl::Status Player::LoadInline(absl::Span<const Key> keys, Played& played) const {
  played = {.wrong_chunks = played.wrong_chunks};
  for (uint32_t start = 0; start < keys.size() && start == played.hit_chunks;
       start += options_.window_chunks) {
    const absl::Span<const Key> chain = keys.subspan(0, start + options_.window_chunks);
    const Stopwatch get;
    KVLOFT_ASSIGN_OR_RETURN(std::vector<std::string> chunks, cache_.Get(chain, start));
    played.load_time += get.elapsed();
    for (size_t i = 0; i < chunks.size(); ++i) {
      played.wrong_chunks +=
          start + i >= chain.size() || !HasContent(chain[start + i], BytesOf(chunks[i]));
    }
    played.hit_chunks += chunks.size();
  }
  return absl::OkStatus();
}

absl::Status Player::Store(absl::Span<const Key> keys, Played& played) const {
  const uint32_t first = std::min(played.engine_chunks + played.hit_chunks, keys.size());
  uint32_t end = first;
  played.store_time = absl::ZeroDuration();
  // Stop at the first dropped chunk, since the chunks after it could never hit.
  for (bool all_held = true; all_held;) {
    const uint32_t count = std::min<size_t>(options_.window_chunks, keys.size() - end);
    KVLOFT_ASSIGN_OR_RETURN(const uint32_t held, StoreWindow(keys, end, count, played.store_time));
    end += std::min(held, count);
    all_held = held == count;
    if (end == keys.size()) break;
  }
  played.stored_chunks = end - first;
  played.dropped_chunks = keys.size() - end;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Player::StoreHeld(absl::Span<const Key> keys,
                                                           uint64_t engine_cache,
                                                           Played& played) const {
  const uint64_t first_new = played.engine_chunks + played.hit_chunks;
  played.store_time = absl::ZeroDuration();
  played.stored_chunks = played.dropped_chunks = 0;
  std::vector<std::string> origins;
  for (uint32_t start = 0; start < keys.size(); start += options_.window_chunks) {
    const absl::Span<const Key> window = keys.subspan(start, options_.window_chunks);
    FillWindow(window);
    const Stopwatch watch;
    client::Transfer store = cache_.Store(keys, *buffer_, FirstSlots(window.size()),
                                          {.start = start, .engine_cache = engine_cache});
    KVLOFT_ASSIGN_OR_RETURN(const uint32_t held, store.Wait());
    played.store_time += watch.elapsed();
    played.stored_chunks += start + held - std::clamp<uint64_t>(first_new, start, start + held);
    if (store.reason() != "on_engine") played.dropped_chunks += window.size() - held;
    std::ranges::move(store.origins(), std::back_inserter(origins));
    origins.resize(start + window.size());
  }
  return origins;
}

absl::Status Player::Offer(absl::Span<const Key> keys,
                           absl::Span<const std::string> origins) const {
  // The windows go tail first, as the engine evicts.
  while (!origins.empty()) {
    const size_t count = std::min<size_t>(options_.window_chunks, origins.size());
    FillWindow(keys.last(count));
    client::StoreOptions options{.start = static_cast<uint32_t>(keys.size() - count),
                                 .origins = {origins.end() - count, origins.end()}};
    KVLOFT_RETURN_IF_ERROR(
        cache_.Store(keys, *buffer_, FirstSlots(count), std::move(options)).Wait().status());
    keys.remove_suffix(count);
    origins.remove_suffix(count);
  }
  return absl::OkStatus();
}

void Player::FillWindow(absl::Span<const Key> keys) const {
  for (uint32_t slot = 0; slot < keys.size(); ++slot) FillContent(keys[slot], (*buffer_)[slot]);
}

absl::StatusOr<uint32_t> Player::StoreWindow(absl::Span<const Key> keys, uint32_t start,
                                             uint32_t count, absl::Duration& time) const {
  std::vector<std::string> chunks(buffer_ ? 0 : count);
  for (std::string& chunk : chunks) chunk.resize(options_.chunk_bytes);
  for (uint32_t i = 0; i < count; ++i) {
    FillContent(keys[start + i], buffer_ ? (*buffer_)[i] : BytesOf(chunks[i]));
  }
  const Stopwatch store;
  absl::StatusOr<uint32_t> held =
      buffer_ ? cache_.Store(keys, *buffer_, FirstSlots(count), {.start = start}).Wait()
              : cache_.Put(keys, chunks, start);
  if (count > 0) time += store.elapsed();
  return held;
}

}  // namespace kvloft::bench
