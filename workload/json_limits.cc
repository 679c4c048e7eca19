#include "workload/json_limits.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr int kMaxJsonDepth = 64;
constexpr size_t kMaxJsonValues = size_t{1} << 20;
// The parser buffers all text since the last string or number. Its errors make several copies of
// that text, with eight characters for each tab or line break.
constexpr size_t kMaxJsonStringBytes = 16 * kMiB;
constexpr size_t kMaxJsonGapBytes = kMiB;

// Returns the length of the string at the start of `text`, including both quotes.
size_t JsonStringBytes(absl::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

// Returns the length of the comment at the start of `text`, or 0 if there is none.
size_t JsonCommentBytes(absl::string_view text) {
  if (absl::StartsWith(text, "//")) return std::min(text.find_first_of("\n\r"), text.size());
  if (!absl::StartsWith(text, "/*")) return 0;
  return std::min(text.find("*/", 2), text.size() - 2) + 2;
}

size_t JsonDigitsBytes(absl::string_view text) {
  return std::ranges::find_if_not(text, absl::ascii_isdigit) - text.begin();
}

}  // namespace

absl::Status CheckJsonLimits(absl::string_view text) {
  int depth = 0;
  size_t values = 0;
  size_t gap_bytes = 0;
  for (size_t step_bytes = 0; !text.empty(); text.remove_prefix(step_bytes)) {
    const char first = text.front();
    if (first == '"' || absl::ascii_isdigit(first)) {
      step_bytes = first == '"' ? JsonStringBytes(text) : JsonDigitsBytes(text);
      if (step_bytes > kMaxJsonStringBytes) {
        return InvalidArgument("a string or number is longer than the limit of ",
                               FormatSize(kMaxJsonStringBytes));
      }
      gap_bytes = 0;
      continue;
    }
    step_bytes = first == '/' ? std::max<size_t>(JsonCommentBytes(text), 1) : 1;
    const bool opens = first == '[' || first == '{';
    if (opens && ++depth > kMaxJsonDepth) {
      return InvalidArgument("it nests deeper than the limit of ", kMaxJsonDepth, " levels");
    }
    if (first == ']' || first == '}') --depth;
    if ((opens || first == ',') && ++values > kMaxJsonValues) {
      return InvalidArgument("it has more than the limit of ", kMaxJsonValues, " values");
    }
    gap_bytes += step_bytes;
    if (gap_bytes > kMaxJsonGapBytes) {
      return InvalidArgument("it goes on without a string or number for more than the limit of ",
                             FormatSize(kMaxJsonGapBytes));
    }
  }
  return absl::OkStatus();
}

}  // namespace kvloft
