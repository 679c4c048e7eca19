#include "common/duration.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {

absl::StatusOr<absl::Duration> ParseDuration(absl::string_view text, absl::Duration longest) {
  absl::Duration duration;
  absl::string_view number = text;
  const absl::Duration unit =
      absl::ConsumeSuffix(&number, "d") ? absl::Hours(24) : absl::Seconds(1);
  if (double count = 0; absl::SimpleAtod(number, &count) && !std::isnan(count)) {
    duration = unit * count;
  } else if (!absl::ParseDuration(text, &duration)) {
    duration = absl::ZeroDuration();
  }
  if (duration > longest) {
    return InvalidArgument("'", text, "' is too long; write at most ",
                           absl::FormatDuration(longest));
  }
  if (duration <= absl::ZeroDuration()) {
    return InvalidArgument("'", text, "' is no time; write it like 500ms, 30s, 5m or 7d");
  }
  return duration;
}

}  // namespace kvloft
