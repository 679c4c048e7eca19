#include "server/config/suggestion.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace kvloft {
namespace {

size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

bool IsNear(absl::string_view word, absl::string_view name) {
  return EditDistance(word, name) <= std::min<size_t>(2, name.size() / 2) ||
         (word.size() >= 3 && absl::StartsWith(name, word));
}

std::string Suggest(absl::string_view word, const std::vector<std::string>& known) {
  const std::string lower = absl::AsciiStrToLower(word);
  const auto distance = [&](const std::string& name) { return EditDistance(lower, name); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  const bool near = nearest != known.end() && IsNear(lower, *nearest);
  return near ? absl::StrCat("did you mean '", *nearest, "'?")
              : absl::StrCat("use one of: ", absl::StrJoin(known, ", "));
}

}  // namespace kvloft
