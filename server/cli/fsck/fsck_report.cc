#include "server/cli/fsck/fsck_report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/size.h"

namespace kvloft {
namespace {

constexpr size_t kMaxRecorded = 10'000;
constexpr size_t kMaxPrinted = 20;

std::string HowMuchIs(uint64_t items) {
  if (items == 0) return "nothing is";
  return absl::StrCat(items, items == 1 ? " item is" : " items are");
}

}  // namespace

void Inspector::Expect(uint64_t size_bytes) {
  MutexLock lock(mutex_);
  expected_bytes_ += size_bytes;
  progress_.emplace(findings_.name + ", MiB", (expected_bytes_ + kMiB - 1) / kMiB);
}

void Inspector::Intact(uint64_t size_bytes) {
  MutexLock lock(mutex_);
  ++findings_.intact_chunks;
  findings_.intact_bytes += size_bytes;
  if (progress_) progress_->Show(findings_.intact_bytes / kMiB);
}

void Inspector::Damaged(const std::string& file, const std::string& what) {
  MutexLock lock(mutex_);
  if (++findings_.damaged <= kMaxRecorded) findings_.damage.push_back({file, what});
}

void Inspector::Note(const std::string& text) {
  MutexLock lock(mutex_);
  if (findings_.notes.size() < kMaxRecorded) findings_.notes.push_back(text);
}

TierCheck Inspector::Finish(absl::Status status) {
  MutexLock lock(mutex_);
  progress_.reset();
  findings_.status = std::move(status);
  return std::move(findings_);
}

std::string FindingsText(const TierCheck& findings) {
  if (!findings.status.ok() && findings.intact_chunks + findings.damaged == 0) return "";
  std::string text = absl::StrCat(findings.name, ": ", findings.intact_chunks, " chunks (",
                                  FormatSize(findings.intact_bytes), ") are intact, and ",
                                  HowMuchIs(findings.damaged), " damaged\n");
  for (const auto& [file, what] : absl::MakeSpan(findings.damage).subspan(0, kMaxPrinted)) {
    absl::StrAppend(&text, "  ", file, ": ", what, "\n");
  }
  for (const std::string& note : absl::MakeSpan(findings.notes).subspan(0, kMaxPrinted)) {
    absl::StrAppend(&text, "  note: ", note, "\n");
  }
  if (findings.damaged > kMaxPrinted || findings.notes.size() > kMaxPrinted) {
    text += "  --json lists more\n";
  }
  return text;
}

std::string FindingsJson(const std::vector<TierCheck>& tiers) {
  using Json = nlohmann::ordered_json;
  Json list = Json::array();
  bool intact = true;
  for (const TierCheck& tier : tiers) {
    Json damage = Json::array();
    for (const auto& [file, what] : tier.damage) damage.push_back({{"file", file}, {"what", what}});
    list.push_back({{"name", tier.name},
                    {"type", tier.type},
                    {"intact_chunks", tier.intact_chunks},
                    {"intact_bytes", tier.intact_bytes},
                    {"damaged", tier.damaged},
                    {"damage", damage},
                    {"notes", tier.notes},
                    {"error", std::string(tier.status.message())}});
    intact = intact && tier.status.ok() && tier.damaged == 0;
  }
  const Json report = {{"intact", intact}, {"tiers", list}};
  return report.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace kvloft
