#include "server/policy/hit_ratio_curve.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvloft {
namespace {

// What a full model holds, of chunks of any size: the larger a chunk, the likelier it is sampled.
constexpr double kSampledChunks = 2048;
// So that the curve follows the traffic, what has been counted is halved this often.
constexpr uint64_t kLookupsPerHalving = 65536;

// From 0 to 1, and independent of the bits by which tables find the key.
double DrawOf(uint64_t hash) {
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
    models_.emplace_back(policy, scale, static_cast<double>(capacity) * scale);
  }
}

void HitRatioCurve::Lookup(const CurveChain& chain, uint32_t start, uint32_t hit_end,
                           uint32_t tokens) {
  const absl::Span<const CurveChunk> wanted = chain.chunks.subspan(start);
  const double fade = ++lookups_ % kLookupsPerHalving == 0 ? 0.5 : 1;
  lookup_tokens_ = lookup_tokens_ * fade + static_cast<double>(wanted.size()) * tokens;
  // Only the difference from this is sampled. Else it would matter greatly whether the few chunks
  // that every request hits happen to be in the sample.
  const auto stored_before =
      static_cast<double>(std::ranges::count(wanted, true, &CurveChunk::stored_before));
  std::vector<uint32_t> positions = AllPositions(chain);
  for (Model& model : models_) {
    const double weight = model.Sample(chain, positions);
    double hits = stored_before;
    bool hit = true;
    for (const SimulatedChunk& chunk : model.sample) {
      if (chunk.position < start) continue;
      hit = hit && model.tier.Contains(chunk.hash);
      hits += weight * (int{hit} - int{chain.chunks[chunk.position].stored_before});
    }
    model.hit_tokens = model.hit_tokens * fade + hits * tokens;
    const size_t held = model.tier.Lookup(model.sample, chain.use);
    while (!model.sample.empty() && model.sample.back().position >= hit_end)
      model.sample.pop_back();
    if (held < model.sample.size()) model.tier.Store(model.sample, chain.use);
  }
}

void HitRatioCurve::Store(const CurveChain& chain) {
  std::vector<uint32_t> positions = AllPositions(chain);
  for (Model& model : models_) {
    model.Sample(chain, positions);
    model.tier.Store(model.sample, chain.use);
  }
}

std::vector<CurvePoint> HitRatioCurve::Points() const {
  std::vector<CurvePoint> points;
  points.reserve(models_.size());
  for (const Model& model : models_) {
    const double hit_rate = model.hit_tokens / std::max(lookup_tokens_, 1.0);
    points.push_back({model.scale, model.capacity, std::clamp(hit_rate, 0.0, 1.0)});
  }
  return points;
}

double HitRatioCurve::Model::Sample(const CurveChain& chain, std::vector<uint32_t>& positions) {
  const double weight =
      std::max(static_cast<double>(capacity) / kSampledChunks / chain.full_size, 1.0);
  std::erase_if(positions, [&](uint32_t position) {
    return DrawOf(chain.chunks[position].hash) * weight >= 1;
  });
  sample.clear();
  for (const uint32_t position : positions) {
    const CurveChunk& chunk = chain.chunks[position];
    // The least size bounds the model when a chain's groups are very sparse.
    const double size = std::max<double>(chunk.size, chain.full_size / 64.0) * weight;
    // Rounded up or down by the hash, so that sizes are right on average.
    const double rounded = std::floor(size + DrawOf(chunk.hash) * weight);
    sample.push_back(
        {chunk.hash, position, static_cast<uint32_t>(std::clamp<double>(rounded, 1, UINT32_MAX))});
  }
  return weight;
}

}  // namespace kvloft
