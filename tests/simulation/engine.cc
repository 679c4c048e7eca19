#include "tests/simulation/engine.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/machine/scheduler.h"
#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

constexpr absl::Duration kSliceTimeout = absl::Seconds(30);

void Dawdle() {
  if (dice.OneIn(2)) Sleep(absl::Microseconds(dice.Below(dice.Pick({30, 300, 3000}))));
}

Bytes BytesOfWords(absl::Span<uint64_t> words) {
  return {reinterpret_cast<std::byte*>(words.data()), words.size() * sizeof(uint64_t)};
}

}  // namespace

std::set<ChunkName> Locate(Cache& cache, const World& world, const Space& space,
                           absl::string_view tiers) {
  const NamespaceId id = Must(cache.OpenNamespace(world.SpecOf(space)));
  std::vector<Key> keys;
  for (uint32_t conversation = 0; conversation < kConversations; ++conversation) {
    for (const Key& key : KeysOf(conversation)) keys.push_back(key);
  }
  std::set<ChunkName> held;
  for (const ChunkEvent& event : Must(cache.Locate(id, keys, space.tenant_name()))) {
    if (!absl::StartsWith(event.tier, tiers)) continue;
    for (const Key& key : event.keys) {
      const uint32_t index = std::ranges::find(keys, key) - keys.begin();
      held.insert({space, event.name->group, KeyNumber(index / kMaxChunks, index % kMaxChunks)});
    }
  }
  return held;
}

Engine::Engine(World& world, Cache& cache, const Space& space, const Copier& copier)
    : world_(world),
      model_(world.model),
      cache_(cache),
      space_(space),
      spec_(world.SpecOf(space)),
      namespace_id_(Must(cache.OpenNamespace(spec_))),
      copier_(copier),
      rank_count_(dice.Pick({1, 1, 2})),
      answers_(rank_count_),
      words_(kMaxChunks * spec_.groups[0].chunk_bytes / sizeof(uint64_t)) {
  Attach();
}

void Engine::Attach() {
  for (uint32_t rank = 0; rank < rank_count_; ++rank) {
    ranks_.emplace_back(cache_, spec_, namespace_id_, rank, rank_count_, copier_);
  }
}

void Engine::Detach() {
  for (const Rank& rank : ranks_) cache_.Detach(rank.attachment());
  ranks_.clear();
}

ChunkName Engine::NameAt(const Prompt& prompt, uint32_t group, uint32_t position) const {
  return {space_, group, KeyNumber(prompt.conversation, position)};
}

absl::Span<uint64_t> Engine::Chunk(uint32_t group) {
  return absl::MakeSpan(words_).first(spec_.groups[group].chunk_bytes / sizeof(uint64_t));
}

void Engine::Act() {
  Prompt prompt{.conversation = static_cast<uint32_t>(dice.Below(kConversations)),
                .end = static_cast<uint32_t>(dice.Between(1, kMaxChunks))};
  if (dice.OneIn(5)) prompt.start = dice.Below(prompt.end);
  const bool inline_bytes = plain() && dice.OneIn(5);
  const uint64_t choice = dice.Below(23);
  Dawdle();
  if (choice >= 20) {
    held_&& choice > 20 ? Offer(*held_) : Hold(prompt);
  } else if (choice < 6) {
    inline_bytes ? Put(prompt) : Store(prompt);
  } else if (choice < 8) {
    StoreAndDrain(prompt);
  } else if (choice == 8) {
    Lookup(prompt, 0);
  } else if (choice == 9) {
    Trespass();
  } else if (const std::optional<Hit> hit = Lookup(prompt, inline_bytes ? 1 : rank_count_)) {
    dice.OneIn(8) ? Sleep(absl::Milliseconds(10)) : Dawdle();
    if (choice == 10) return;  // The lease is left to expire, or to end with the engine.
    if (choice == 11) return cache_.Release(hit->lease, spec_.tenant);
    if (inline_bytes) return Get(*hit);
    choice == 12 ? CancelLoad(*hit) : Load(*hit);
  }
}

void Engine::Compute(const Prompt& prompt, Version version) {
  for (uint32_t group = 0; group < spec_.groups.size(); ++group) {
    for (uint32_t position = prompt.start; position < prompt.end; ++position) {
      Fill(NameAt(prompt, group, position), version, Chunk(group));
      for (Rank& rank : ranks_) rank.Put(group, position, Chunk(group));
    }
  }
}

uint32_t Engine::Store(const Prompt& prompt) {
  const Version version = model_.BeginStore(space_);
  Trace("store ", version, ": ", spec_.tenant, " ", spec_.name, " conversation ",
        prompt.conversation, " chunks ", prompt.start, " to ", prompt.end);
  Compute(prompt, version);
  const bool dies = dice.OneIn(20);
  const bool in_parts = !dies && rank_count_ == 1 && dice.OneIn(5);
  const uint32_t senders = dies ? dice.Between(1, rank_count_) : rank_count_;
  StoreParams params{.keys = KeysOf(prompt.conversation, prompt.end),
                     .slices = rank_count_,
                     .store_id = absl::StrCat(version),
                     .stage = in_parts ? StoreStage::kOpening : StoreStage::kWhole};
  const absl::Duration began = Uptime();
  for (uint32_t rank = 0; rank < senders; ++rank) {
    const bool late = Uptime() - began >= kSliceTimeout;
    if (late) model_.NoteStoreRenewed(version);
    params.transfer = ranks_[rank].OfferBlocks(prompt.start, prompt.end);
    cache_.Store(params, answers_[rank].Callback());
    if (rank == 0 || late) model_.NoteStoreBegun(version);
    Dawdle();
  }
  if (in_parts && Must(answers_[0].Await()).awaits_part) {
    params.stage = StoreStage::kPart;
    cache_.Store(params, answers_[0].Callback());
  }
  if (dies) {
    Detach();
    Attach();
  } else if (dice.OneIn(8)) {
    Note(kCancels);
    Rank& rank = ranks_[dice.Below(rank_count_)];
    rank.fence().Cancel();
    rank.Reuse();
  }
  uint32_t count = dies ? 0 : prompt.end - prompt.start;
  for (uint32_t rank = 0; rank < senders; ++rank) {
    const TransferResult result = Must(answers_[rank].Await());
    Trace("store ", version, " holds ", result.count, " ", result.reason);
    // One that is given up sends nothing on to the tiers, not even what the pool held already.
    const bool given_up = result.reason == "cancelled" || result.reason == "copy_failed";
    count = given_up ? 0 : std::min(count, result.count);
  }
  for (Rank& rank : ranks_) rank.Reuse();
  return prompt.start + count;
}

void Engine::Hold(const Prompt& prompt) {
  const uint64_t engine_cache = dice.Between(1, 4);  // A new id is a reset.
  Must(cache_.ReportEngineCache({.attachment = ranks_[0].attachment(),
                                 .namespace_id = namespace_id_,
                                 .engine_cache = engine_cache,
                                 .tenant = spec_.tenant}));
  const Version version = model_.BeginStore(space_);
  Trace("hold ", version, ": ", spec_.tenant, " ", spec_.name, " conversation ",
        prompt.conversation, " chunks ", prompt.start, " to ", prompt.end);
  TransferResult result = SendSlices(prompt, version, {.engine_cache = engine_cache});
  if (!result.origins.empty()) held_ = Held{prompt, version, std::move(result.origins)};
}

// The bytes are those of the first store, so the model holds them to its purges and its age.
void Engine::Offer(const Held& held) {
  Trace("offer of store ", held.version);
  const TransferResult result = SendSlices(held.prompt, held.version, {.origins = held.origins});
  Note(kOfferedChunks, result.count);
}

TransferResult Engine::SendSlices(const Prompt& prompt, Version version, StoreParams params) {
  Compute(prompt, version);
  params.keys = KeysOf(prompt.conversation, prompt.end);
  params.slices = rank_count_;
  params.store_id = absl::StrCat("held ", model_.Now().order);
  const bool is_new = params.origins.empty();
  const absl::Duration began = Uptime();
  for (uint32_t rank = 0; rank < rank_count_; ++rank) {
    const bool late = is_new && Uptime() - began >= kSliceTimeout;
    if (late) model_.NoteStoreRenewed(version);
    params.transfer = ranks_[rank].OfferBlocks(prompt.start, prompt.end);
    cache_.Store(params, answers_[rank].Callback());
    if ((is_new && rank == 0) || late) model_.NoteStoreBegun(version);
  }
  TransferResult result;
  for (uint32_t rank = rank_count_; rank-- > 0;) result = Must(answers_[rank].Await());
  for (Rank& rank : ranks_) rank.Reuse();
  return result;
}

uint32_t Engine::Put(const Prompt& prompt) {
  const Version version = model_.BeginStore(space_);
  Trace("put ", version, ": ", spec_.tenant, " ", spec_.name, " conversation ", prompt.conversation,
        " chunks ", prompt.start, " to ", prompt.end);
  const size_t size = Chunk(0).size();
  const auto words = absl::MakeSpan(words_).first((prompt.end - prompt.start) * size);
  for (uint32_t i = 0; i * size < words.size(); ++i) {
    Fill(NameAt(prompt, 0, prompt.start + i), version, words.subspan(i * size, size));
  }
  cache_.StoreInline(namespace_id_, KeysOf(prompt.conversation, prompt.end), prompt.start,
                     BytesOfWords(words), answers_[0].Callback(), spec_.tenant);
  model_.NoteStoreBegun(version);
  return prompt.start + Must(answers_[0].Await()).count;
}

void Engine::StoreAndDrain(const Prompt& prompt) {
  const Moment began = model_.Now();
  const Prompt stored{prompt.conversation, prompt.start, Store(prompt)};
  cache_.Drain([] { return false; });
  Trace("drained");
  if (!world_.roomy || model_.damaged()) return;
  const std::set<ChunkName> on_disk = Locate(cache_, world_, space_, "disk0");
  for (const ChunkName& chunk : on_disk) model_.Promise(chunk, began);
  const std::set<ChunkName> on_any_disk = Locate(cache_, world_, space_, "disk");
  // The pool may evict a chunk before it is written.
  const bool evicted = cache_.Stats().tiers.front().state.evicted_chunks > 0;
  if (!evicted && !model_.damaged() && !model_.MayHaveEnded(space_, began)) {
    CheckDrained(stored, on_any_disk);
  }
}

void Engine::CheckDrained(const Prompt& stored, const std::set<ChunkName>& on_disk) const {
  for (uint32_t position = stored.start; position < stored.end; ++position) {
    for (uint32_t group = 0; group < spec_.groups.size(); ++group) {
      if (on_disk.contains(NameAt(stored, group, position))) continue;
      // A store skips a chunk that only the small second disk has, and that disk may then evict it.
      // Such a chunk has never been in the pool, which has evicted nothing.
      if (cache_.Stats().tiers.back().state.evicted_chunks > 0 &&
          !Locate(cache_, world_, space_, "memory").contains(NameAt(stored, group, position))) {
        continue;
      }
      Violation("a drain ended before chunk ", position, " of its store was written");
    }
  }
}

uint32_t Engine::PromisedEnd(const Prompt& prompt) const {
  for (uint32_t position = prompt.start; position < prompt.end; ++position) {
    for (uint32_t group = 0; group < spec_.groups.size(); ++group) {
      if (!model_.Promised(NameAt(prompt, group, position))) return position;
    }
  }
  return prompt.end;
}

std::optional<Engine::Hit> Engine::Lookup(const Prompt& prompt, uint32_t readers) {
  const Moment moment = model_.Now();
  const uint32_t promised_end = PromisedEnd(prompt);
  const LookupResult result = Must(cache_.Lookup({.attachment = ranks_[0].attachment(),
                                                  .namespace_id = namespace_id_,
                                                  .keys = KeysOf(prompt.conversation, prompt.end),
                                                  .start = prompt.start,
                                                  .readers = readers,
                                                  .tenant = spec_.tenant}));
  Trace("lookup: ", spec_.tenant, " ", spec_.name, " conversation ", prompt.conversation,
        " chunks ", prompt.start, " to ", prompt.end, " hits to ", result.count);
  if (readers > 0) Note(kAskedChunks, prompt.end - prompt.start);
  if (!model_.damaged() && !model_.MayHaveEnded(space_, moment)) {
    if (result.count < promised_end) Violation("a drained chunk is lost: chunk ", result.count);
    Note(kPromisedChunks, promised_end - prompt.start);
  }
  if (!result.lease) return std::nullopt;
  world_.latest_lease[space_.tenant] = result.lease;
  return Hit{{prompt.conversation, prompt.start, result.count}, *result.lease, moment};
}

void Engine::Load(const Hit& hit) {
  const Moment load = model_.Now();
  const bool hurried = dice.OneIn(10);
  for (uint32_t rank = 0; rank < rank_count_; ++rank) {
    ranks_[rank].Reuse();
    cache_.Load({.transfer = ranks_[rank].OfferBlocks(hit.prompt.start, hit.prompt.end),
                 .lease = hit.lease,
                 .timeout = hurried ? absl::Microseconds(200) : absl::InfiniteDuration()},
                answers_[rank].Callback());
    Dawdle();
  }
  uint32_t count = kMaxChunks;
  for (const Answer& answer : answers_) {
    const TransferResult result = Must(answer.Await());
    if (!hurried) CheckComplete(hit, result);
    count = std::min(count, result.count);
  }
  CheckLoaded(hit, count, load);
}

void Engine::CheckLoaded(const Hit& hit, uint32_t count, const Moment& load) {
  const uint32_t end = hit.prompt.start + count;
  for (uint32_t group = 0; group < spec_.groups.size(); ++group) {
    const uint32_t window = spec_.groups[group].window_chunks;
    const uint32_t needed = window == 0 ? count : std::min(window, count);
    for (uint32_t position = end - needed; position < end; ++position) {
      // Each rank's load is one of its own, and may meet another copy of the chunk.
      const ChunkName name = NameAt(hit.prompt, group, position);
      for (const Rank& rank : ranks_) {
        Fill(name, VersionOf(rank.FirstWord(group, position)), Chunk(group));
        rank.Take(group, position, Chunk(group));
        model_.CheckServed(name, Chunk(group), hit.moment, load);
      }
    }
  }
  Note(kLoadedChunks, count);
}

// A lease keeps its chunks, so a load falls short only for a cause that the model knows of.
void Engine::CheckComplete(const Hit& hit, const TransferResult& result) const {
  Trace("loaded ", result.count, " ", result.reason);
  if (result.count == hit.prompt.end - hit.prompt.start) return;
  if (world_.drives_fail || model_.MayHaveEnded(space_, hit.moment)) return;
  if (result.reason == "copy_failed" && copier_.failure_odds != 0) return;
  if (result.reason == "damaged" && model_.damaged()) return;
  Violation("a leased chunk did not arrive: ", result.reason);
}

void Engine::CancelLoad(const Hit& hit) {
  Note(kCancels);
  Rank& rank = ranks_[0];
  cache_.Load({rank.OfferBlocks(hit.prompt.start, hit.prompt.end), hit.lease},
              answers_[0].Callback());
  Dawdle();
  rank.fence().Cancel();
  while (rank.fence().claimed()) Sleep(absl::Microseconds(100));
  rank.Reuse();
  Must(answers_[0].Await());
  if (!rank.OnlyReused()) Violation("a late copy landed in blocks that the engine had taken back");
  cache_.Release(hit.lease, spec_.tenant);
}

void Engine::Get(const Hit& hit) {
  const Moment load = model_.Now();
  const size_t size = Chunk(0).size();
  const auto words = absl::MakeSpan(words_).first((hit.prompt.end - hit.prompt.start) * size);
  std::ranges::fill(words, 0);
  cache_.LoadInline(hit.lease, hit.prompt.start, BytesOfWords(words), absl::InfiniteDuration(),
                    answers_[0].Callback(), spec_.tenant);
  const TransferResult result = Must(answers_[0].Await());
  CheckComplete(hit, result);
  Note(kLoadedChunks, result.count);
  for (uint32_t i = 0; i < result.count; ++i) {
    model_.CheckServed(NameAt(hit.prompt, 0, hit.prompt.start + i), words.subspan(i * size, size),
                       hit.moment, load);
  }
}

// Its owner finds out if the release has any effect.
void Engine::Trespass() {
  const std::optional<LeaseId> lease = world_.latest_lease[(space_.tenant + 1) % kTenants];
  if (!lease) return;
  Note(kTrespasses);
  cache_.LoadInline(*lease, 0, BytesOfWords(Chunk(0)), absl::InfiniteDuration(),
                    answers_[0].Callback(), spec_.tenant);
  if (Must(answers_[0].Await()).reason != "lease_ended") Violation("a foreign lease was accepted");
  cache_.Release(*lease, spec_.tenant);
}

}  // namespace kvloft::simulation
