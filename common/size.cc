#include "common/size.h"

#include <charconv>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr absl::string_view kPrefixes = "KMGTP";
// Up to here a double holds every whole number.
constexpr double kMaxSizeBytes = 0x1p53;

std::optional<double> UnitBytes(absl::string_view text) {
  const std::string upper = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(text));
  absl::string_view unit = absl::StripSuffix(upper, "B");
  if (unit.empty()) return 1;
  const double base = absl::ConsumeSuffix(&unit, "I") ? 1024 : 1000;
  const size_t index = unit.size() == 1 ? kPrefixes.find(unit) : absl::string_view::npos;
  if (index == absl::string_view::npos) return std::nullopt;
  return std::pow(base, static_cast<double>(index + 1));
}

}  // namespace

absl::StatusOr<uint64_t> ParseSize(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::optional<double> unit = UnitBytes(text.substr(rest - text.data()));
  if (error != std::errc() || !unit || !std::isfinite(number) || std::signbit(number)) {
    return InvalidArgument("'", text, "' is not a size; write it like 64GiB, 1.5TB or 65536");
  }
  if (*unit == 1 && number != std::floor(number)) {
    return InvalidArgument("'", text, "' is not a whole number of bytes; add a unit such as GiB");
  }
  const double size_bytes = std::round(number * *unit);
  if (size_bytes > kMaxSizeBytes) {
    return InvalidArgument("'", text, "' is too large; the largest size is 8PiB");
  }
  return static_cast<uint64_t>(size_bytes);
}

std::string FormatSize(uint64_t size_bytes) {
  if (size_bytes < kKiB) return absl::StrCat(size_bytes, " B");
  double value = static_cast<double>(size_bytes) / 1024;
  size_t index = 0;
  for (; value >= 1024 && index + 1 < kPrefixes.size(); ++index) value /= 1024;
  return absl::StrFormat("%.4g %ciB", value, kPrefixes[index]);
}

}  // namespace kvloft
