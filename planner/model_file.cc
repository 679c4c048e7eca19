#include "planner/model_file.h"

#include <climits>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <utility>

#include "absl/strings/str_replace.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft::plan {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConfigBytes = 16 * kMiB;

// The variables are tried in the same order as huggingface_hub tries them.
fs::path HubCache() {
  for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HOME", ".cache/huggingface/hub"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::path(folder) / below;
  }
  return ".cache/huggingface/hub";
}

absl::StatusOr<fs::path> FindSnapshot(const std::string& id) {
  const fs::path entry = HubCache() / ("models--" + absl::StrReplaceAll(id, {{"/", "--"}}));
  if (std::string revision; std::ifstream(entry / "refs/main") >> std::setw(NAME_MAX) >> revision) {
    return entry / "snapshots" / revision;
  }
  // A model that was downloaded by revision has no refs/main.
  std::error_code error;
  fs::directory_iterator snapshots(entry / "snapshots", error);
  if (snapshots == fs::directory_iterator()) {
    return InvalidArgument("'", id, "' is no file or folder, and no model in ", HubCache().string(),
                           "; give the path of its config.json");
  }
  fs::path first = *snapshots;
  if (snapshots.increment(error) == fs::directory_iterator()) return first;
  return InvalidArgument("'", id, "' has several revisions in ", first.parent_path().string(),
                         "; give the folder of one");
}

}  // namespace

absl::StatusOr<ModelFile> ReadModelFile(const std::string& model) {
  fs::path path = model;
  std::error_code ignored;
  if (!fs::exists(path, ignored)) {
    KVLOFT_ASSIGN_OR_RETURN(path, FindSnapshot(model));
  }
  if (fs::is_directory(path, ignored)) path /= "config.json";
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  if (!file || file.read(text.data(), static_cast<std::streamsize>(text.size())).bad()) {
    return InvalidArgument(ErrnoError("cannot read ", path.string()).message());
  }
  text.resize(file.gcount());
  if (text.size() > kMaxConfigBytes) {
    return InvalidArgument(path.string(), " is larger than ", FormatSize(kMaxConfigBytes),
                           "; give the model's config.json");
  }
  return ModelFile{path.string(), std::move(text)};
}

}  // namespace kvloft::plan
