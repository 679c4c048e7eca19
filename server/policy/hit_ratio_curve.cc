#include "server/policy/hit_ratio_curve.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvloft {
namespace {

// A full simulation holds about this many positions whatever their size, because the sampling rate
// rises with the size.
constexpr double kSampledChunks = 2048;
// The counts are halved this often, so that the curve follows changes in the traffic.
constexpr uint64_t kLookupsPerHalving = 65536;

// Maps a hash to a uniform number from 0 to 1, independently of the bits by which tables find the
// key.
double UniformOf(uint64_t hash) {
  return static_cast<double>(hash * 0x9E3779B97F4A7C15 >> 11) * 0x1p-53;
}

std::vector<uint32_t> AllPositions(const CurveChain& chain) {
  std::vector<uint32_t> positions(chain.chunks.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

HitRatioCurve::HitRatioCurve(Policy policy, uint64_t capacity) {
  for (const double scale : kScales) {
    caches_.emplace_back(policy, scale, static_cast<double>(capacity) * scale);
  }
}

void HitRatioCurve::Lookup(const CurveChain& chain, uint32_t start, uint32_t hit_end,
                           uint32_t tokens) {
  const absl::Span<const CurveChunk> wanted = chain.chunks.subspan(start);
  const double decay = ++lookups_ % kLookupsPerHalving == 0 ? 0.5 : 1;
  lookup_tokens_ = lookup_tokens_ * decay + static_cast<double>(wanted.size()) * tokens;
  // The hits of an unbounded tier serve as a control variate: they are counted over all keys, and
  // only the difference from them is sampled. Otherwise the estimate would depend greatly on
  // whether the few chunks that every request hits are in the sample.
  const auto stored_before =
      static_cast<double>(std::ranges::count(wanted, true, &CurveChunk::stored_before));
  std::vector<uint32_t> positions = AllPositions(chain);
  for (MiniCache& cache : caches_) {
    const double weight = cache.Sample(chain, positions);
    double hits = stored_before;
    bool hit = true;
    for (const SimulatedChunk& chunk : cache.sample) {
      if (chunk.position < start) continue;
      hit = hit && cache.tier.Contains(chunk.hash);
      hits += weight * (int{hit} - int{chain.chunks[chunk.position].stored_before});
    }
    cache.hit_tokens = cache.hit_tokens * decay + hits * tokens;
    const size_t held = cache.tier.Lookup(cache.sample, chain.use);
    while (!cache.sample.empty() && cache.sample.back().position >= hit_end)
      cache.sample.pop_back();
    if (held < cache.sample.size()) cache.tier.Store(cache.sample, chain.use);
  }
}

void HitRatioCurve::Store(const CurveChain& chain) {
  std::vector<uint32_t> positions = AllPositions(chain);
  for (MiniCache& cache : caches_) {
    cache.Sample(chain, positions);
    cache.tier.Store(cache.sample, chain.use);
  }
}

void HitRatioCurve::AddEngineHits(double tokens) {
  lookup_tokens_ += tokens;
  for (MiniCache& cache : caches_) cache.hit_tokens += tokens;
}

void HitRatioCurve::SetEngineCapacity(uint64_t capacity) {
  for (MiniCache& cache : caches_) {
    cache.engine_capacity = capacity;
    cache.tier.SetCapacity(cache.capacity + capacity);
  }
}

std::vector<CurvePoint> HitRatioCurve::Points() const {
  std::vector<CurvePoint> points;
  points.reserve(caches_.size());
  for (const MiniCache& cache : caches_) {
    const double hit_rate = cache.hit_tokens / std::max(lookup_tokens_, 1.0);
    points.push_back({cache.scale, cache.capacity, std::clamp(hit_rate, 0.0, 1.0)});
  }
  return points;
}

double HitRatioCurve::MiniCache::Sample(const CurveChain& chain, std::vector<uint32_t>& positions) {
  const double weight = std::max(
      static_cast<double>(capacity + engine_capacity) / kSampledChunks / chain.full_size, 1.0);
  std::erase_if(positions, [&](uint32_t position) {
    return UniformOf(chain.chunks[position].hash) * weight >= 1;
  });
  sample.clear();
  for (const uint32_t position : positions) {
    const CurveChunk& chunk = chain.chunks[position];
    // The minimum size bounds the simulation's entries when a chain's groups are very sparse.
    const double size = std::max<double>(chunk.size, chain.full_size / 64.0) * weight;
    // Stochastic rounding, by the hash, keeps the sizes right on average.
    const double rounded = std::floor(size + UniformOf(chunk.hash) * weight);
    sample.push_back(
        {chunk.hash, position, static_cast<uint32_t>(std::clamp<double>(rounded, 1, UINT32_MAX))});
  }
  return weight;
}

}  // namespace kvloft
