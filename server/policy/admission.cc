#include "server/policy/admission.h"

#include <algorithm>

namespace kvloft {
namespace {

// A byte that comes back pays for so many that are written. Where fewer come back, the share that
// is written falls in proportion, which costs at most 1 / (4 * 64) of the hit rate.
constexpr double kWritesPerRead = 64;
constexpr uint32_t kPromptsPerSample = 32;
// Fewer prompts or lookups than this prove nothing.
constexpr uint64_t kLeastRequests = 256;
constexpr size_t kMaxScopes = 4096;
constexpr uint64_t kRememberedPerChunk = 4;

// What the history says of a key, as bits.
constexpr uint32_t kOffered = 1;
constexpr uint32_t kDeclined = 2;
constexpr uint32_t kWanted = 4;    // It was asked for after it was declined.
constexpr uint32_t kCredited = 8;  // Once is all, or one popular prefix would pay for any junk.

// Spread evenly over the requests, and with no period that traffic is likely to have.
bool IsSample(uint32_t request) { return request * 0x9E3779B9U < UINT32_MAX / kPromptsPerSample; }

// Each tenant numbers its own requests.
uint64_t PromptOf(const Admission::Offer& offer) {
  return offer.scope * 0x9E3779B97F4A7C15U + offer.request;
}

uint64_t BytesOf(absl::Span<const Admission::Chunk> chunks) {
  uint64_t size_bytes = 0;
  for (const Admission::Chunk& chunk : chunks) size_bytes += chunk.size_bytes;
  return size_bytes;
}

}  // namespace

Admission::Admission(const AdmissionOptions& options, absl::Time now) : options_(options) {
  if (options.budget_bytes_per_day) budget_.emplace(*options.budget_bytes_per_day, now);
}

Admission::Verdict Admission::Judge(const Offer& offer, absl::Time now) {
  if (offer.chunks.empty()) return {};
  history_.Allow(options_.capacity_bytes / offer.chunks[0].size_bytes * kRememberedPerChunk);
  for (const Chunk& chunk : offer.chunks) history_.Prefetch(chunk.hash);
  Scope& scope = ScopeOf(offer.scope);
  scope.prompts += offer.request != scope.last_request;
  scope.last_request = offer.request;
  const size_t deserving = Deserving(scope, offer);
  Verdict verdict{.admitted = deserving};
  if (budget_ && deserving > 0 &&
      !budget_->Spend(PromptOf(offer), BytesOf(offer.chunks.first(deserving)), now)) {
    verdict.admitted = 0;
  }
  for (size_t i = 0; i < offer.chunks.size(); ++i) {
    const Chunk& chunk = offer.chunks[i];
    const uint32_t known = history_.Get(chunk.hash);
    // The later stores of a prompt offer its declined head again.
    if ((known & kDeclined) == 0) {
      scope.debt_bytes += chunk.size_bytes;
      if (i >= verdict.admitted) ++(i < deserving ? verdict.over_budget : verdict.unread);
    }
    const uint32_t declined = (known & kDeclined) != 0 ? known : kOffered | kDeclined;
    history_.Set(chunk.hash, i < verdict.admitted ? kOffered : declined);
  }
  scope.debt_bytes = std::min(scope.debt_bytes, PatienceBytes(scope));
  scope.has_declined = scope.has_declined || verdict.admitted < offer.chunks.size();
  return verdict;
}

void Admission::NoteLookup(const Lookup& lookup) {
  Scope& scope = ScopeOf(lookup.scope);
  scope.lookups += lookup.new_request;
  const auto above = scope.has_declined ? lookup.above : absl::Span<const Chunk>();
  for (const absl::Span<const Chunk> chunks : {above, lookup.here, lookup.others}) {
    for (const Chunk& chunk : chunks) history_.Prefetch(chunk.hash);
  }
  for (const Chunk& chunk : above) {
    const uint32_t known = history_.Get(chunk.hash);
    if ((known & kDeclined) != 0) history_.Set(chunk.hash, known | kWanted);
  }
  for (const Chunk& chunk : lookup.here) {
    if (history_.Get(chunk.hash) == kCredited) continue;
    history_.Set(chunk.hash, kCredited);
    Credit(scope, chunk.size_bytes);
  }
  for (const Chunk& chunk : lookup.others) {
    const uint32_t known = history_.Get(chunk.hash);
    if (known == 0 || (known & kCredited) != 0) continue;
    history_.Set(chunk.hash, known | kWanted | kCredited);
    Credit(scope, chunk.size_bytes);
  }
}

void Admission::NoteReadElsewhere(uint64_t size_bytes) {
  // Idle scopes end up with all the credit that they may have, and then take no part.
  const double least_debt_bytes = -static_cast<double>(options_.capacity_bytes);
  double takers = 0;
  for (const auto& [id, scope] : scopes_) takers += scope.debt_bytes > least_debt_bytes ? 1 : 0;
  if (takers == 0) return;
  for (auto& [id, scope] : scopes_) Credit(scope, static_cast<double>(size_bytes) / takers);
}

AdmissionState Admission::State(absl::Time now) const {
  AdmissionState state;
  for (const auto& [id, scope] : scopes_) state.reduced_scopes += Reduced(scope);
  if (budget_) state.allowance_bytes = budget_->AllowanceBytes(now);
  return state;
}

Admission::Scope& Admission::ScopeOf(uint64_t scope_id) {
  if (scopes_.size() == kMaxScopes && !scopes_.contains(scope_id)) {
    scopes_.erase(std::min_element(scopes_.begin(), scopes_.end(), [](auto& a, auto& b) {
      return a.second.last_use < b.second.last_use;
    }));
  }
  Scope& scope = scopes_[scope_id];
  scope.last_use = ++uses_;
  return scope;
}

// Whoever stores without looking up is filling the tier for later, and may fill all of it.
double Admission::PatienceBytes(const Scope& scope) const {
  const uint64_t filling_bytes = scope.lookups < kLeastRequests ? options_.capacity_bytes : 0;
  return static_cast<double>(2 * options_.above_bytes + filling_bytes);
}

bool Admission::Reduced(const Scope& scope) const {
  return !options_.admit_all && scope.prompts >= kLeastRequests &&
         scope.debt_bytes >= PatienceBytes(scope);
}

// How many leading chunks are worth their write.
size_t Admission::Deserving(const Scope& scope, const Offer& offer) const {
  size_t count = offer.chunks.size();
  if (!Reduced(scope) || offer.promised || IsSample(offer.request)) return count;
  while (count > 0 && (history_.Get(offer.chunks[count - 1].hash) & kWanted) == 0) --count;
  // The other groups of that position go along.
  while (count > 0 && count < offer.chunks.size() &&
         offer.chunks[count].position == offer.chunks[count - 1].position) {
    ++count;
  }
  return count;
}

// A scope that has been read much may then write the whole tier over before it is doubted.
void Admission::Credit(Scope& scope, double size_bytes) const {
  scope.debt_bytes =
      std::max(std::min(scope.debt_bytes, PatienceBytes(scope)) - size_bytes * kWritesPerRead,
               -static_cast<double>(options_.capacity_bytes));
}

}  // namespace kvloft
