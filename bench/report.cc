#include "bench/report.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/size.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

using Value = nlohmann::ordered_json;

std::string Line(const Value& value) {
  return value.dump(-1, ' ', false, Value::error_handler_t::replace) + "\n";
}

std::string Bandwidth(double bytes_per_second) {
  return bytes_per_second > 0 ? absl::StrFormat("%.2f GB/s", bytes_per_second / 1e9) : "-";
}

std::string Ratio(const Spread& ratio) {
  return absl::StrFormat("%.2f (%.2f-%.2f)", ratio.median, ratio.lower_quartile,
                         ratio.upper_quartile);
}

Value SpreadJson(const Spread& spread) {
  return {{"median", spread.median},
          {"lower_quartile", spread.lower_quartile},
          {"upper_quartile", spread.upper_quartile},
          {"min", spread.min},
          {"max", spread.max}};
}

Value SeriesJson(const std::vector<double>& series) {
  if (series.empty()) return nullptr;
  Value value = SpreadJson(SpreadOf(series));
  value["rounds"] = series;
  return value;
}

std::string Median(const std::vector<double>& series, const std::string& unit) {
  if (series.empty()) return "-";
  const double median = SpreadOf(series).median;
  if (unit == "B/s") return Bandwidth(median);
  if (unit == "B") return FormatSize(static_cast<uint64_t>(median));
  if (unit == "s") return absl::StrFormat("%.3f ms", median * 1e3);
  return absl::StrFormat("%.4g %s", median, unit);
}

std::string RatioOf(const std::vector<double>& above, const std::vector<double>& below) {
  return above.empty() || below.empty() ? "-" : Ratio(SpreadOfRatios(above, below));
}

std::string Target(const Comparison& row) {
  if (row.at_least) return absl::StrCat(">= ", *row.at_least);
  return row.at_most ? absl::StrCat("<= ", *row.at_most) : "";
}

std::string ComparisonRows(const std::vector<Comparison>& rows) {
  std::string text;
  constexpr char kRow[] = "  %-31s %14s  %-15s %11s  %-16s  %-16s  %s\n";
  absl::StrAppendFormat(&text, kRow, "", "kvloft", "baseline", "", "ratio", "control", "target");
  std::string heading;
  for (const Comparison& row : rows) {
    if (std::exchange(heading, row.name) != row.name) absl::StrAppend(&text, row.name, "\n");
    absl::StrAppendFormat(&text, kRow, row.case_name, Median(row.ours, row.unit), row.baseline_name,
                          Median(row.baseline, row.unit), RatioOf(row.ours, row.baseline),
                          RatioOf(row.control, row.baseline), Target(row));
    if (!row.fio.empty()) {
      absl::StrAppendFormat(&text, kRow, "", "", "fio", Median(row.fio, row.unit),
                            RatioOf(row.ours, row.fio), "-", "");
    }
    if (!row.note.empty()) absl::StrAppend(&text, "    (", row.note, ")\n");
  }
  return text;
}

Value ComparisonJson(const Comparison& row) {
  return {{"name", row.name},
          {"baseline", row.baseline_name},
          {"ratio", SpreadJson(SpreadOfRatios(row.ours, row.baseline))},
          {"control_ratio", SpreadJson(SpreadOfRatios(row.control, row.baseline))},
          {"kvloft_bytes_per_second", SeriesJson(row.ours)},
          {"baseline_bytes_per_second", SeriesJson(row.baseline)},
          {"control_bytes_per_second", SeriesJson(row.control)},
          {"fio_bytes_per_second", SeriesJson(row.fio)}};
}

}  // namespace

std::string Table(const ReplayResult& result) {
  const Played& sum = result.played;
  std::string text = absl::StrFormat(
      "%d requests with %d input tokens in %.1f s, in chunks of %s\n\n", result.requests,
      result.input_tokens, absl::ToDoubleSeconds(result.time), FormatSize(result.chunk_bytes));
  constexpr char kRow[] = "%-10s %9s %12s %12s\n";
  absl::StrAppendFormat(&text, kRow, "tier", "hit rate", "loaded", "bandwidth");
  const auto add_row = [&](const TierShare& tier) {
    absl::StrAppendFormat(
        &text, kRow, tier.name, absl::StrFormat("%.2f%%", 100 * result.HitRate(tier.hit_chunks)),
        FormatSize(tier.hit_chunks * result.chunk_bytes),
        Bandwidth(BytesPerSecond(tier.timed_chunks * result.chunk_bytes, tier.time)));
  };
  for (const TierShare& tier : result.tiers) add_row(tier);
  add_row({"total", "", sum.hit_chunks, sum.hit_chunks, sum.load_time});
  if (sum.engine_chunks + result.offered_chunks > 0) {
    absl::StrAppendFormat(
        &text, "\nThe engine's own cache hit %.2f%%, which makes %.2f%% in all. It offered %s.\n",
        100 * result.HitRate(sum.engine_chunks),
        100 * result.HitRate(sum.engine_chunks + sum.hit_chunks),
        FormatSize(result.offered_chunks * result.chunk_bytes));
  }

  text += "\n";
  if (sum.stored_chunks + sum.dropped_chunks > 0) {
    const uint64_t stored_bytes = sum.stored_chunks * result.chunk_bytes;
    absl::StrAppendFormat(
        &text, "Stored %s at %s; %d chunks were dropped.\n", FormatSize(stored_bytes),
        Bandwidth(BytesPerSecond(stored_bytes, sum.store_time)), sum.dropped_chunks);
  }
  if (result.interrupted_requests > 0) {
    absl::StrAppendFormat(&text, "Requests that waited for the daemon to come back: %d.\n",
                          result.interrupted_requests);
  }
  absl::StrAppendFormat(&text, "Checked every byte of %d chunks: %d wrong.\n", sum.hit_chunks,
                        sum.wrong_chunks);
  return text;
}

std::string Json(const ReplayResult& result) {
  const Played& sum = result.played;
  const auto rate = [&](uint64_t chunks, absl::Duration time) {
    return BytesPerSecond(chunks * result.chunk_bytes, time);
  };
  Value tiers = Value::array();
  for (const TierShare& tier : result.tiers) {
    tiers.push_back({{"name", tier.name},
                     {"type", tier.type},
                     {"hit_rate", result.HitRate(tier.hit_chunks)},
                     {"hit_tokens", tier.hit_chunks * kTraceChunkTokens},
                     {"loaded_bytes", tier.hit_chunks * result.chunk_bytes},
                     {"load_bytes_per_second", rate(tier.timed_chunks, tier.time)}});
  }
  return Line({{"requests", result.requests},
               {"hit_rate", result.HitRate(sum.engine_chunks + sum.hit_chunks)},
               {"engine_hit_rate", result.HitRate(sum.engine_chunks)},
               {"wrong_chunks", sum.wrong_chunks},
               {"input_tokens", result.input_tokens},
               {"hit_tokens", (sum.engine_chunks + sum.hit_chunks) * kTraceChunkTokens},
               {"chunk_bytes", result.chunk_bytes},
               {"loaded_bytes", sum.hit_chunks * result.chunk_bytes},
               {"stored_bytes", sum.stored_chunks * result.chunk_bytes},
               {"offered_bytes", result.offered_chunks * result.chunk_bytes},
               {"dropped_chunks", sum.dropped_chunks},
               {"interrupted_requests", result.interrupted_requests},
               {"seconds", absl::ToDoubleSeconds(result.time)},
               {"load_bytes_per_second", rate(sum.hit_chunks, sum.load_time)},
               {"store_bytes_per_second", rate(sum.stored_chunks, sum.store_time)},
               {"tiers", tiers}});
}

std::string Table(const RestartResult& result) {
  const auto row = [](const char* name, const std::vector<double>& series) {
    const Spread seconds = SpreadOf(series);
    return absl::StrFormat("%-40s %.2f s (%.2f-%.2f)\n", name, seconds.median, seconds.min,
                           seconds.max);
  };
  return absl::StrFormat(
      "From the start of a daemon with %d chunks to its first hit. Medians of %d restarts,\n"
      "with the range in brackets.\n\n%s%s",
      result.chunks, result.after_kill.size(),
      row("after kill -9, with a full pool and disk", result.after_kill),
      row("after a reboot, with a full disk", result.after_reboot));
}

std::string Json(const RestartResult& result) {
  return Line({{"chunks", result.chunks},
               {"after_kill_seconds", SeriesJson(result.after_kill)},
               {"after_reboot_seconds", SeriesJson(result.after_reboot)}});
}

std::string Table(const SharedResult& result) {
  const SharedOptions& options = result.options;
  std::string text = absl::StrFormat(
      "A prefix of %s in chunks of %s from a shared tier. Medians of %d interleaved pairs,\n"
      "with the quartiles in brackets. The control is the baseline against itself.\n\n%s\n",
      FormatSize(options.size_bytes), FormatSize(options.chunk_bytes), options.rounds,
      ComparisonRows({result.load}));
  if (!result.extra_delays.empty()) {
    absl::StrAppendFormat(
        &text, "With %d ms added to every storage call, it took %s such delays longer.\n",
        options.delay_ms, Ratio(SpreadOf(result.extra_delays)));
  }
  if (const std::optional<Join>& join = result.join) {
    absl::StrAppendFormat(
        &text,
        "A new daemon served after %.2f s, and had indexed %d chunks after %.2f s, "
        "in %.0f bytes each.\n",
        absl::ToDoubleSeconds(join->serving), join->chunks, absl::ToDoubleSeconds(join->indexed),
        join->bytes_per_chunk);
  }
  for (const std::string& note : result.notes) absl::StrAppend(&text, note, "\n");
  return text;
}

std::string Json(const SharedResult& result) {
  Value join = nullptr;
  if (result.join) {
    join = {{"chunks", result.join->chunks},
            {"serving_seconds", absl::ToDoubleSeconds(result.join->serving)},
            {"indexed_seconds", absl::ToDoubleSeconds(result.join->indexed)},
            {"bytes_per_chunk", result.join->bytes_per_chunk}};
  }
  return Line({{"chunk_bytes", result.options.chunk_bytes},
               {"size_bytes", result.options.size_bytes},
               {"load", ComparisonJson(result.load)},
               {"delay_ms", result.options.delay_ms},
               {"extra_delays", SeriesJson(result.extra_delays)},
               {"join", join},
               {"notes", result.notes}});
}

std::string Table(const SimulateResult& result) {
  std::string text = absl::StrFormat(
      "%d requests with %d input tokens, on one tier of %d chunks with the policy %s\n\n"
      "Simulated hit rate: %.2f%%\n",
      result.requests, result.input_tokens, result.options.chunks, NameOf(result.options.policy),
      100 * result.HitRate());
  if (result.options.engine_chunks > 0) {
    absl::StrAppendFormat(&text, "Of that, from the engine's own %d chunks: %.2f%%\n",
                          result.options.engine_chunks,
                          100 * result.ShareOf(result.engine_hit_tokens));
  }
  return text;
}

std::string Json(const SimulateResult& result) {
  return Line({{"requests", result.requests},
               {"hit_rate", result.HitRate()},
               {"engine_hit_rate", result.ShareOf(result.engine_hit_tokens)},
               {"input_tokens", result.input_tokens},
               {"hit_tokens", result.hit_tokens},
               {"chunks", result.options.chunks},
               {"engine_chunks", result.options.engine_chunks},
               {"policy", NameOf(result.options.policy)}});
}

std::string Table(const PlayResult& result) {
  return absl::StrFormat(
      "%d requests with %d input tokens, at %.3g a second; the service rate is %.3g\n\n"
      "hit rate             %s\n"
      "time to first token  %.3f s on average, %.3f s at p50, %.3f s at p99\n"
      "of that, queued      %.0f%%\n",
      result.requests, result.input_tokens, result.rate, result.service_rate,
      result.hit_rate ? absl::StrFormat("%.2f%%", 100 * *result.hit_rate) : "unknown",
      result.mean_ttft_seconds, result.p50_ttft_seconds, result.p99_ttft_seconds,
      100 * result.queued_share);
}

std::string Json(const PlayResult& result) {
  return Line({{"requests", result.requests},
               {"input_tokens", result.input_tokens},
               {"service_rate", result.service_rate},
               {"rate", result.rate},
               {"hit_rate", result.hit_rate ? Value(*result.hit_rate) : Value()},
               {"mean_ttft_seconds", result.mean_ttft_seconds},
               {"p50_ttft_seconds", result.p50_ttft_seconds},
               {"p99_ttft_seconds", result.p99_ttft_seconds},
               {"queued_share", result.queued_share},
               {"warnings", result.warnings}});
}

std::string Table(const std::vector<Comparison>& rows) {
  return "Medians of interleaved rounds, with the quartiles in brackets. The control is the\n"
         "baseline against itself.\n\n" +
         ComparisonRows(rows);
}

std::string Json(const std::vector<Comparison>& rows) {
  Value list = Value::array();
  for (const Comparison& row : rows) {
    list.push_back({{"name", row.name},
                    {"case", row.case_name},
                    {"unit", row.unit},
                    {"ours", row.ours},
                    {"baseline_name", row.baseline_name},
                    {"baseline", row.baseline},
                    {"control", row.control},
                    {"beside", row.fio.empty() ? Value() : Value{{"fio", row.fio}}},
                    {"at_least", row.at_least ? Value(*row.at_least) : Value()},
                    {"at_most", row.at_most ? Value(*row.at_most) : Value()},
                    {"note", row.note}});
  }
  return Line(list);
}

}  // namespace kvloft::bench
