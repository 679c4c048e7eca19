#include "server/config/yaml_limits.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <sstream>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr int kMaxYamlDocuments = 16;
constexpr size_t kMaxYamlDepth = 16;
// This is enough for the most tenants, each with the most users, groups and certificates.
constexpr uint64_t kMaxYamlNodes = uint64_t{1} << 18;
constexpr uint64_t kMaxYamlTextBytes = 4 * kMiB;

// The parser can be stopped only by an exception.
struct YamlTooLarge : YAML::Exception {
  using YAML::Exception::Exception;
};

// Measures the size that the file would have with every alias expanded.
class YamlMeter final : public YAML::EventHandler {
 public:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  void OnDocumentStart(Mark) override { anchored_.clear(); }
  void OnDocumentEnd() override {}
  void OnNull(Mark mark, YAML::anchor_t anchor) override { OnScalar(mark, "", anchor, ""); }
  void OnScalar(Mark mark, Text, YAML::anchor_t anchor, Text value) override {
    const Size size{.nodes = 1, .text_bytes = value.size()};
    anchored_[anchor] = size;
    Add(mark, size);
  }
  void OnAlias(Mark mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end()) {
      throw YamlTooLarge(mark,
                         "this alias lies inside what it stands for, so it nests without end");
    }
    Add(mark, found->second);
  }
  void OnSequenceStart(Mark mark, Text, YAML::anchor_t anchor, YAML::EmitterStyle::value) override {
    Open(mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(Mark mark, Text, YAML::anchor_t anchor, YAML::EmitterStyle::value) override {
    Open(mark, anchor);
  }
  void OnMapEnd() override { Close(); }

 private:
  struct Size {
    uint64_t nodes = 0;
    uint64_t text_bytes = 0;
  };
  struct Collection {
    YAML::anchor_t anchor;
    Size total_before;
  };

  void Add(Mark mark, Size size) {
    total_.nodes += size.nodes;
    total_.text_bytes += size.text_bytes;
    if (total_.nodes <= kMaxYamlNodes && total_.text_bytes <= kMaxYamlTextBytes) return;
    throw YamlTooLarge(mark,
                       absl::StrCat("with its aliases written out, the file passes the limit of ",
                                    total_.nodes > kMaxYamlNodes
                                        ? absl::StrCat(kMaxYamlNodes, " keys and values")
                                        : absl::StrCat(FormatSize(kMaxYamlTextBytes), " of text")));
  }

  void Open(Mark mark, YAML::anchor_t anchor) {
    if (open_.size() == kMaxYamlDepth) {
      throw YamlTooLarge(
          mark, absl::StrCat("the file nests deeper than the limit of ", kMaxYamlDepth, " levels"));
    }
    open_.push_back({anchor, total_});
    Add(mark, {.nodes = 1});
  }

  void Close() {
    const Collection& closed = open_.back();
    anchored_[closed.anchor] = {total_.nodes - closed.total_before.nodes,
                                total_.text_bytes - closed.total_before.text_bytes};
    open_.pop_back();
  }

  Size total_;
  std::vector<Collection> open_;
  // The size of each anchored node that has ended.
  absl::flat_hash_map<YAML::anchor_t, Size> anchored_;
};

}  // namespace

absl::Status CheckYamlLimits(const std::string& text, const std::string& file_name) {
  std::istringstream stream(text);
  YamlMeter meter;
  try {
    YAML::Parser parser(stream);
    // After a stray comma, the parser would report empty documents forever.
    for (int documents = 1; parser.HandleNextDocument(meter); ++documents) {
      if (documents <= kMaxYamlDocuments) continue;
      return InvalidArgument(file_name, ": this is not one YAML document; remove any comma or ",
                             "'---' that stands outside the settings");
    }
  } catch (const YamlTooLarge& error) {
    return InvalidArgument(file_name, " line ", error.mark.line + 1, ": ", error.msg,
                           "; name a YAML file of settings");
  } catch (const YAML::Exception&) {
    return absl::OkStatus();  // The loader fails at the same place, and explains the mistake.
  }
  return absl::OkStatus();
}

}  // namespace kvloft
