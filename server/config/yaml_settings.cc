// Turns YAML into Settings. This file knows only the structure. MakeConfig gives the keys their
// meaning.
#include <fcntl.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/size.h"
#include "common/status.h"
#include "common/unique_fd.h"
#include "server/config/settings.h"
#include "server/config/yaml_limits.h"

namespace kvloft {
namespace {

constexpr size_t kMaxFileBytes = kMiB;

class YamlReader {
 public:
  explicit YamlReader(std::string file_name) : file_name_(std::move(file_name)) {}

  absl::StatusOr<Settings> Read(const std::string& text) const {
    try {
      KVLOFT_ASSIGN_OR_RETURN(const YAML::Node root, OnlyDocument(text));
      return ReadRoot(root);
    } catch (const YAML::Exception& error) {
      return InvalidArgument(Where(error.mark), ": this is not YAML (", error.msg,
                             "); check this line and the one before: indent with spaces, put a "
                             "plain space after each colon, and close every quote and bracket");
    }
  }

 private:
  std::string Where(const YAML::Mark& mark) const {
    return mark.is_null() ? file_name_ : absl::StrCat(file_name_, " line ", mark.line + 1);
  }

  // YAML::Load would ignore all but the first document.
  absl::StatusOr<YAML::Node> OnlyDocument(const std::string& text) const {
    KVLOFT_RETURN_IF_ERROR(CheckYamlLimits(text, file_name_));
    std::vector<YAML::Node> filled;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) filled.push_back(document);
    }
    if (filled.size() > 1) {
      return InvalidArgument(Where(filled[1].Mark()),
                             ": a second YAML document starts here; put all settings in one");
    }
    return filled.empty() ? YAML::Node() : filled.front();
  }

  absl::StatusOr<Settings> ReadRoot(const YAML::Node& root) const {
    Settings result;
    if (root.IsNull()) return result;
    if (!root.IsMap()) {
      return InvalidArgument(Where(root.Mark()), ": expected 'KEY: VALUE' lines, such as ",
                             "'memory: 64GiB', with a space after the colon");
    }
    const std::vector<ListKey> lists = ListKeys();
    for (const auto& entry : root) {
      const std::string key = CanonicalKey(entry.first.Scalar());
      const auto list = std::ranges::find(lists, key, &ListKey::name);
      if (list == lists.end()) {
        result.settings.push_back(ReadSetting(entry.first, entry.second));
      } else if (result.lists.contains(key)) {
        return InvalidArgument(Where(entry.first.Mark()), ": ", key, " is given twice; put all ",
                               key, " in one list");
      } else {
        KVLOFT_ASSIGN_OR_RETURN(result.lists[key], ReadList(*list, entry.second));
      }
    }
    return result;
  }

  absl::StatusOr<std::vector<ItemSettings>> ReadList(const ListKey& list,
                                                     const YAML::Node& node) const {
    std::vector<ItemSettings> items;
    for (const YAML::Node& each : Items(node)) {
      KVLOFT_ASSIGN_OR_RETURN(ItemSettings item, ReadItem(list, each, items.size() + 1));
      items.push_back(std::move(item));
    }
    return items;
  }

  absl::StatusOr<ItemSettings> ReadItem(const ListKey& list, const YAML::Node& node,
                                        size_t number) const {
    ItemSettings item{.where = Where(node.Mark())};
    const std::string context = absl::StrCat(item.where, ": ", list.item, " ", number);
    if (node.IsScalar()) {
      absl::StatusOr<ItemSettings> parsed = ParseItemText(list, node.Scalar(), item.where);
      return parsed.ok() ? parsed : WithContext(context, parsed.status());
    }
    if (!node.IsMap()) {
      return InvalidArgument(context, ": expected keys, such as ", list.yaml_example);
    }
    for (const auto& entry : node) {
      item.settings.push_back(ReadSetting(entry.first, entry.second));
    }
    return item;
  }

  Setting ReadSetting(const YAML::Node& key, const YAML::Node& value) const {
    Setting setting{.key = key.Scalar(), .where = Where(key.Mark())};
    for (const YAML::Node& item : Items(value)) {
      setting.nested |= item.IsMap() || item.IsSequence();
      setting.values.emplace_back(absl::StripAsciiWhitespace(item.Scalar()));
    }
    return setting;
  }

  // A single value counts as a list of one.
  static std::vector<YAML::Node> Items(const YAML::Node& node) {
    if (node.IsNull()) return {};
    if (!node.IsSequence()) return {node};
    return {node.begin(), node.end()};
  }

  const std::string file_name_;
};

}  // namespace

absl::StatusOr<Settings> ParseYamlSettings(const std::string& text, const std::string& file_name) {
  // YAML allows lines that end in CR alone, and yaml-cpp does not.
  const bool has_line_feed = absl::StrContains(text, '\n');
  return YamlReader(file_name).Read(has_line_feed ? text
                                                  : absl::StrReplaceAll(text, {{"\r", "\n"}}));
}

absl::StatusOr<Settings> ReadYamlSettings(const std::string& path) {
  const auto unreadable = [&path] {
    return InvalidArgument("--config: cannot read '", path, "': ", std::strerror(errno),
                           "; name a YAML file that this user may read");
  };
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return unreadable();
  std::string text;
  while (text.size() <= kMaxFileBytes) {
    char block[4096];
    const ssize_t count = read(file.get(), block, sizeof(block));
    if (count < 0) return unreadable();
    if (count == 0) return ParseYamlSettings(text, path);
    text.append(block, count);
  }
  return InvalidArgument("--config: '", path, "' is larger than ", FormatSize(kMaxFileBytes),
                         "; name a YAML file of settings");
}

}  // namespace kvloft
