#include "planner/chart.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace kvloft::plan {
namespace {

constexpr int kLeft = 76;
constexpr int kRight = 480;
constexpr int kTop = 28;
constexpr int kBottom = 260;
constexpr int kColours = 5;

double Place(const Axis& axis, double value, int from, int to) {
  const auto scaled = [&](double number) { return axis.logarithmic ? std::log(number) : number; };
  const double low = scaled(axis.ticks.front().value);
  return std::lerp(from, to, (scaled(value) - low) / (scaled(axis.ticks.back().value) - low));
}

std::string Label(double x, double y, const char* anchor, const std::string& text) {
  return absl::StrFormat(R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
                         EscapeHtml(text));
}

std::string Axes(const Chart& chart) {
  std::string svg = Label(8, 12, "start", chart.y.title) +
                    Label((kLeft + kRight) / 2.0, kBottom + 42, "middle", chart.x.title);
  for (const Tick& tick : chart.x.ticks) {
    const double x = Place(chart.x, tick.value, kLeft, kRight);
    absl::StrAppendFormat(&svg, R"(<path class="grid" d="M%.1f %dV%d"/>%s)", x, kTop, kBottom,
                          Label(x, kBottom + 20, "middle", tick.label));
  }
  for (const Tick& tick : chart.y.ticks) {
    const double y = Place(chart.y, tick.value, kBottom, kTop);
    absl::StrAppendFormat(&svg, R"(<path class="grid" d="M%d %.1fH%d"/>%s)", kLeft, y, kRight,
                          Label(kLeft - 8, y + 4, "end", tick.label));
  }
  return svg;
}

}  // namespace

std::string EscapeHtml(absl::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string ChartHtml(const Chart& chart) {
  std::string svg = Axes(chart);
  std::string legend;
  int index = 0;
  for (const Line& line : chart.lines) {
    const std::string style = absl::StrCat("c", index++ % kColours, line.reference ? " dash" : "");
    absl::StrAppend(&svg, "<polyline class=\"", style, "\" points=\"");
    for (const Line::Point& point : line.points) {
      absl::StrAppendFormat(&svg, "%.1f,%.1f ", Place(chart.x, point.x, kLeft, kRight),
                            Place(chart.y, point.y, kBottom, kTop));
    }
    svg += "\"/>";
    absl::StrAppend(&legend, "<li><i class=\"", style, "\"></i>", EscapeHtml(line.name), "</li>");
  }
  const std::string caption = EscapeHtml(chart.caption);
  return absl::StrCat("<figure><figcaption>", caption,
                      R"(</figcaption><svg viewBox="0 0 520 310" role="img" aria-label=")", caption,
                      "\">", svg, "</svg><ul>", legend, "</ul></figure>\n");
}

}  // namespace kvloft::plan
