// Draws line charts as HTML with inline SVG. The page's style sheet supplies the colours.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace kvloft::plan {

struct Tick {
  double value = 0;
  std::string label;
};

// An axis runs from its first tick to its last.
struct Axis {
  std::string title;
  std::vector<Tick> ticks;
  bool logarithmic = false;
};

struct Line {
  struct Point {
    double x = 0;
    double y = 0;
  };

  std::string name;
  std::vector<Point> points;
  bool reference = false;  // It marks the line that the others are compared with.
};

struct Chart {
  std::string caption;
  Axis x;
  Axis y;
  std::vector<Line> lines;
};

std::string ChartHtml(const Chart& chart);

// The result is safe both as text and as an attribute value.
std::string EscapeHtml(absl::string_view text);

}  // namespace kvloft::plan
