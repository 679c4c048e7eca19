#include "tests/policy/workloads.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

namespace kvloft {
namespace {

// SplitMix64's mixing, which is the same in every run.
uint64_t Mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

}  // namespace

Hashes ChainOf(uint64_t name, size_t length, Hashes head) {
  for (size_t i = 1; i <= length; ++i) head.push_back(Mix(name << 20 | i));
  return head;
}

std::vector<SimulatedChunk> ChunksOf(const Hashes& hashes) {
  std::vector<SimulatedChunk> chunks(hashes.size());
  for (uint32_t i = 0; i < hashes.size(); ++i) chunks[i] = {hashes[i], i};
  return chunks;
}

Requests Conversations(size_t requests, size_t rewritten) {
  struct Talk {
    Hashes chain;
    uint64_t pause = 0;
  };
  constexpr uint64_t kFirstName = 1'000'000;
  std::mt19937_64 random(1);
  std::multimap<uint64_t, Talk> due;
  for (int i = 0; i < 60; ++i) due.emplace(random() % 1000, Talk());
  Requests trace;
  while (trace.size() < requests) {
    auto next = due.extract(due.begin());
    Talk& talk = next.mapped();
    if (talk.chain.empty() || random() % 12 == 0) {
      talk = {ChainOf(kFirstName - random() % 3, 4 + rewritten), uint64_t{200} << random() % 4};
    }
    talk.chain.resize(talk.chain.size() - rewritten);
    talk.chain = ChainOf(kFirstName + 1 + trace.size(), 1 + rewritten + random() % 3, talk.chain);
    trace.push_back(talk.chain);
    next.key() += talk.pause + random() % talk.pause;
    due.insert(std::move(next));
  }
  return trace;
}

Requests Loop(size_t documents, size_t requests) {
  Requests trace(requests);
  for (size_t i = 0; i < requests; ++i) trace[i] = ChainOf(i % documents, 10);
  return trace;
}

Requests Recency(size_t requests) {
  std::mt19937_64 random(2);
  std::vector<uint64_t> latest_first(1024);
  for (size_t i = 0; i < latest_first.size(); ++i) latest_first[i] = 10'000 + i;
  Requests trace(requests);
  for (Hashes& request : trace) {
    const auto depth = static_cast<int>(std::exp2(static_cast<double>(random() % 1000) / 100));
    const auto chosen = latest_first.begin() + depth;
    std::rotate(latest_first.begin(), chosen, chosen + 1);
    request = ChainOf(latest_first.front(), 10);
  }
  return trace;
}

size_t Simulation::Play(const Hashes& request) {
  const std::vector<SimulatedChunk> chunks = ChunksOf(request);
  const size_t hits = tier.Lookup(chunks, predictor.Begin(request));
  for (size_t i = hits; i < request.size(); ++i) orphans += tier.Contains(request[i]);
  tier.Store(chunks, predictor.Continue(request));
  return hits;
}

double Simulation::HitRate(const Requests& requests) {
  size_t hits = 0;
  size_t chunks = 0;
  for (const Hashes& request : requests) {
    hits += Play(request);
    chunks += request.size();
  }
  return static_cast<double>(hits) / static_cast<double>(chunks);
}

}  // namespace kvloft
