#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "planner/chart.h"
#include "planner/report.h"
#include "planner/tables.h"

namespace kvloft::plan {
namespace {

constexpr char kHead[] = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #57606a; --rule: #d8dee4;
  --panel: #f3f5f8; --c1: #0b62c4; --c2: #c25400; --c3: #13795b; --c4: #9a3fb5; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181d; --ink: #e6eaef; --soft: #a0aab6; --rule: #333b45; --panel: #1e242c;
    --c1: #6cb2ff; --c2: #ffa657; --c3: #56d6a5; --c4: #d9a1f0; }
}
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; }
h2, figcaption { margin: 1.8rem 0 .4rem; font-size: 1.05rem; font-weight: bold; }
.advice, pre { padding: .8rem 1rem; border-radius: 6px; background: var(--panel); }
.advice { border-left: 4px solid var(--c1); font-size: 1.1rem; }
section, pre { overflow-x: auto; }
table { min-width: 60%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem 1.4rem .3rem 0; border-bottom: 1px solid var(--rule); text-align: right;
  white-space: nowrap; }
th, td:last-child { color: var(--soft); font-weight: normal; }
tr > :first-child, tr > :last-child { text-align: left; }
.charts { display: flex; flex-wrap: wrap; gap: 0 2rem; }
figure { flex: 1 1 22rem; max-width: 36rem; margin: 0; }
figure ul { display: flex; flex-wrap: wrap; gap: 0 1.2rem; margin: 0; padding: 0; list-style: none; }
figure i { display: inline-block; width: 1.5rem; margin: 0 .4rem .25rem 0; border-top: 3px solid; }
text { fill: var(--soft); font-size: 13px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 2.5; stroke-linejoin: round; }
figure .dash { border-top-style: dashed; stroke-dasharray: 7 5; }
.c1 { color: var(--c1); } .c2 { color: var(--c2); }
.c3 { color: var(--c3); } .c4 { color: var(--c4); }
</style>
)";

// Returns a logarithmic axis whose powers of ten cover all the lines.
Axis TimeAxis(const std::vector<Line>& lines) {
  double low = std::numeric_limits<double>::max();
  double high = 0;
  for (const Line& line : lines) {
    low = std::min(low, line.points.front().y);
    high = std::max(high, line.points.back().y);
  }
  Axis axis{.title = "Time", .logarithmic = true};
  for (int power = static_cast<int>(std::floor(std::log10(low)));
       axis.ticks.size() < 2 || axis.ticks.back().value < high; ++power) {
    const double seconds = std::pow(10.0, power);
    axis.ticks.push_back(
        {seconds, power < 0 ? FormatSeconds(seconds) : absl::StrCat(seconds, " s")});
  }
  return axis;
}

Chart CrossoverChart(const Deployment& deployment) {
  Chart chart{.caption = "Crossover: restore or compute (predicted)",
              .x = {"Prompt, in tokens",
                    {{128, "128"},
                     {512, "512"},
                     {2048, "2k"},
                     {8192, "8k"},
                     {32768, "32k"},
                     {131072, "128k"}},
                    true}};
  const auto add = [&](const std::string& name, const auto& seconds) {
    Line line{.name = name, .reference = chart.lines.empty()};
    for (int step = 0; step <= 40; ++step) {
      const double tokens = chart.x.ticks.front().value * std::exp2(step / 4.0);
      line.points.push_back({tokens, seconds(std::llround(tokens))});
    }
    chart.lines.push_back(line);
  };
  add("prefill", [&](uint64_t tokens) { return deployment.prefill.Seconds(0, tokens); });
  add("memory", [&](uint64_t tokens) { return RestoreSeconds(deployment, nullptr, tokens); });
  for (const Candidate& tier : deployment.tiers) {
    add(tier.name, [&](uint64_t tokens) { return RestoreSeconds(deployment, &tier, tokens); });
  }
  chart.y = TimeAxis(chart.lines);
  return chart;
}

Chart CapacityChart(const Prediction& prediction) {
  Chart chart{
      .caption = "Capacity: hit rate by tier size (predicted)",
      .x = {.title = "Size of one tier", .logarithmic = true},
      .y = {"Hit rate", {{0, "0%"}, {0.25, "25%"}, {0.5, "50%"}, {0.75, "75%"}, {1, "100%"}}},
      .lines = {{.name = "the GPU alone", .reference = true}, {.name = "with the tier"}}};
  for (const CapacityPoint& point : prediction.capacity_curve) {
    const auto size = static_cast<double>(point.size_bytes);
    chart.lines[0].points.push_back({size, prediction.scenarios[0].hit_rate()});
    chart.lines[1].points.push_back({size, point.hit_rate});
  }
  const double low = std::floor(std::log2(std::max(chart.lines[1].points.front().x, 1.0)));
  const double span = std::log2(std::max(chart.lines[1].points.back().x, 2.0)) - low;
  const double stride = std::ceil(span / 5);
  for (int i = 0; (i - 1) * stride < span; ++i) {
    const double size = std::exp2(low + i * stride);
    chart.x.ticks.push_back({size, FormatSize(static_cast<uint64_t>(size))});
  }
  return chart;
}

std::string TableHtml(const Table& table) {
  std::string html = absl::StrCat("<section><h2>", EscapeHtml(table.title), "</h2><table>\n");
  const char* tag = "th";
  for (const auto& row : table.rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      absl::StrAppend(&html, "<", tag, ">", EscapeHtml(cell), "</", tag, ">");
    }
    html += "</tr>\n";
    tag = "td";
  }
  return html + "</table></section>\n";
}

}  // namespace

std::string HtmlReport(const Plan& plan) {
  const std::string title = EscapeHtml("kvloft plan for " + plan.model);
  std::string html = absl::StrCat(kHead, "<title>", title, "</title>\n<h1>", title, "</h1>\n");
  if (plan.prediction) {
    absl::StrAppend(&html, "<p class=\"advice\">", EscapeHtml(Recommendation(plan)), "</p>\n");
  }
  html += "<div class=\"charts\">\n";
  if (!plan.prefill.empty()) html += ChartHtml(CrossoverChart(plan.deployment));
  if (plan.prediction) html += ChartHtml(CapacityChart(*plan.prediction));
  html += "</div>\n";
  for (const Table& table : TablesOf(plan)) html += TableHtml(table);
  if (!plan.notes.empty()) html += "<h2>Notes</h2>\n";
  for (const std::string& note : plan.notes)
    absl::StrAppend(&html, "<p>", EscapeHtml(note), "</p>\n");
  if (const std::string config = DaemonConfig(plan); !config.empty()) {
    absl::StrAppend(&html, "<h2>For <code>kvloft serve --config</code></h2>\n<pre>",
                    EscapeHtml(config), "</pre>\n");
  }
  return html + "</html>\n";
}

}  // namespace kvloft::plan
