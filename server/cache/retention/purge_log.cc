#include "server/cache/retention/purge_log.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/log.h"

namespace kvloft {
namespace {

constexpr size_t kMaxKnownNames = 4096;
constexpr size_t kLoggedNameBytes = 256;
// A daemon that was away may learn of thousands at once.
constexpr size_t kMaxLinesAtOnce = 64;

// The same on every daemon, so that the one which made the purge can be found.
std::string PurgeId(const PurgeRecord& purge) {
  const uint64_t scope_bits = purge.scope.tenant ^ (purge.scope.name >> 1);
  return absl::StrFormat("%016x-%d", purge.run ^ scope_bits, purge.count);
}

}  // namespace

void PurgeLog::RecordName(absl::string_view name) {
  const NameTag tag = TagOf(name);
  MutexLock lock(mutex_);
  if (names_.size() == kMaxKnownNames) names_.erase(names_.begin());
  names_.try_emplace(tag, absl::CEscape(name.substr(0, kLoggedNameBytes)));
}

void PurgeLog::Begin(absl::Span<const PurgeRecord> purges, absl::string_view source,
                     Counts before) {
  for (const PurgeRecord& purge : purges.subspan(0, kMaxLinesAtOnce)) {
    LogInfo("purge ", PurgeId(purge), " of ", Describe("namespace", purge.scope.name), " of ",
            Describe("tenant", purge.scope.tenant), " ", source);
  }
  if (purges.size() > kMaxLinesAtOnce) {
    LogInfo("each of ", purges.size() - kMaxLinesAtOnce, " more purges ", source);
  }
  if (!under_way()) {
    before_ = std::move(before);
    first_id_ = PurgeId(purges.front());
  }
  purges_ += purges.size();
}

void PurgeLog::End(const Counts& after) {
  std::vector<std::string> removed;
  for (size_t i = 0; i < after.size(); ++i) {
    // A drive that is replaced takes its count with it.
    const uint64_t chunks = after[i].second - std::min(after[i].second, (*before_)[i].second);
    removed.push_back(absl::StrCat(chunks, " chunks from ", after[i].first));
  }
  LogInfo("purge ", first_id_, purges_ > 1 ? absl::StrCat(" and ", purges_ - 1, " more") : "",
          " removed ", absl::StrJoin(removed, ", "));
  before_.reset();
  purges_ = 0;
}

std::string PurgeLog::Describe(absl::string_view kind, NameTag tag) const {
  if (tag == 0) return absl::StrCat("every ", kind);
  MutexLock lock(mutex_);
  const auto name = names_.find(tag);
  if (name != names_.end()) return absl::StrCat(kind, " '", name->second, "'");
  return absl::StrFormat("the %s with tag %016x", kind, tag);
}

}  // namespace kvloft
