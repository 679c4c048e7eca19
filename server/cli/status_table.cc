#include "server/cli/status_table.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/size.h"
#include "server/access/caller.h"

namespace kvloft {
namespace {

using Json = nlohmann::json;
using Cells = std::vector<std::string>;

std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return text;
}

// Cells in columns, and under a row the notes that are too long for a cell.
class Table {
 public:
  explicit Table(Cells header) { AddRow(std::move(header)); }

  void AddRow(Cells cells) {
    widths_.resize(cells.size());
    for (size_t i = 0; i < cells.size(); ++i) widths_[i] = std::max(widths_[i], cells[i].size());
    rows_.push_back({.cells = std::move(cells)});
  }

  void AddNote(absl::string_view label, const std::string& text) {
    if (!text.empty()) absl::StrAppend(&rows_.back().notes, "  ", label, ": ", text, "\n");
  }

  // Empty if there is only the header.
  std::string Text() const {
    if (rows_.size() == 1) return "";
    std::string text = "\n";
    for (const Row& row : rows_) {
      for (size_t i = 0; i + 1 < row.cells.size(); ++i) {
        absl::StrAppend(&text, row.cells[i],
                        std::string(widths_[i] + 2 - row.cells[i].size(), ' '));
      }
      absl::StrAppend(&text, row.cells.back(), "\n", row.notes);
    }
    return text;
  }

 private:
  struct Row {
    Cells cells;
    std::string notes;
  };
  std::vector<Row> rows_;
  std::vector<size_t> widths_;
};

std::string Text(const Json& object, const char* key) {
  return Printable(object.at(key).get<std::string>());
}
uint64_t Number(const Json& object, const char* key) { return object.at(key).get<uint64_t>(); }
std::string Count(const Json& object, const char* key) { return absl::StrCat(Number(object, key)); }
std::string Size(const Json& object, const char* key) { return FormatSize(Number(object, key)); }
std::string OrDash(const std::string& text) { return text.empty() ? "-" : text; }

std::string Share(uint64_t part, uint64_t whole) {
  if (whole == 0) return "-";
  return absl::StrFormat("%.1f%%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

// "a=1, b=2", without the counts that are 0.
std::string Pairs(const Json& object) {
  Cells pairs;
  for (const auto& [key, value] : object.items()) {
    if (value == 0) continue;
    pairs.push_back(key + "=" + (value.is_string() ? value.get<std::string>() : value.dump()));
  }
  return Printable(absl::StrJoin(pairs, ", "));
}

std::string Summary(const Json& status) {
  const std::string missed = Pairs(status.at("missed_tokens"));
  const uint64_t looked_up = Number(status, "lookup_tokens");
  const uint64_t hit = Number(status, "hit_tokens");
  return absl::StrFormat(
      "kvloft %s   attachments %d   leases %d   transfers in flight %d\n"
      "hit rate %s (%d of %d tokens)%s\n",
      Text(status, "version"), Number(status, "attachments"), Number(status, "leases"),
      Number(status, "transfers_in_flight"), Share(hit, looked_up), hit, looked_up,
      missed.empty() ? "" : "   missed: " + missed);
}

std::string Curve(const Json& tier) {
  Cells points;
  for (const Json& point : tier.at("hit_rate_curve")) {
    points.push_back(absl::StrFormat("%.1f%% at %s", 100 * point.at("hit_rate").get<double>(),
                                     Size(point, "capacity_bytes")));
  }
  return absl::StrJoin(points, ", ");
}

std::string Tenants(const Json& tier) {
  Cells tenants;
  for (const Json& tenant : tier.at("tenants")) {
    if (Number(tenant, "used_bytes") == 0) continue;
    const bool capped = tenant.at("quota_bytes") != tier.at("capacity_bytes");
    tenants.push_back(absl::StrCat(Text(tenant, "name"), " ", Size(tenant, "used_bytes"),
                                   capped ? " of " + Size(tenant, "quota_bytes") : ""));
  }
  return absl::StrJoin(tenants, ", ");
}

std::string ReadSpeedText(const Json& tier) {
  const double latency = tier.at("read_latency_seconds").get<double>();
  if (latency == 0) return "";
  return absl::StrFormat("%.1f ms each, %s/s, %s queued", 1000 * latency,
                         Size(tier, "read_bytes_per_second"), Size(tier, "read_queue_bytes"));
}

std::string Prefill(const Json& prefill) {
  if (prefill.is_null()) return "";
  return absl::StrFormat(
      "%.3f ms a token, %.3f ms more for every 1,000 before it, %.0f%% busy, %d waiting",
      1e3 * prefill.at("seconds_per_token").get<double>(),
      1e6 * prefill.at("seconds_per_token_pair").get<double>(),
      100 * prefill.at("busy_share").get<double>(), Number(prefill, "waiting_requests"));
}

std::string Tiers(const Json& status) {
  Table table({"TIER", "HEALTH", "USED", "CAPACITY", "FULL", "CHUNKS", "HIT TOKENS", "READ",
               "WRITTEN", "BACKLOG"});
  for (const Json& tier : status.at("tiers")) {
    table.AddRow({Text(tier, "name"), tier.at("healthy").get<bool>() ? "ok" : "FAILING",
                  Size(tier, "used_bytes"), Size(tier, "capacity_bytes"),
                  Share(Number(tier, "used_bytes"), Number(tier, "capacity_bytes")),
                  Count(tier, "chunks"), Count(tier, "hit_tokens"), Size(tier, "read_bytes"),
                  Size(tier, "written_bytes"), Size(tier, "backlog_bytes")});
    table.AddNote(tier.at("read_only") == true ? "read-only at" : "at", Text(tier, "detail"));
    if (Number(status, "lookup_tokens") > 0) table.AddNote("alone it would hit", Curve(tier));
    table.AddNote("tenants", Tenants(tier));
    table.AddNote("ended chunks", Pairs({{"purged", tier.at("purged_chunks")},
                                         {"expired", tier.at("expired_chunks")}}));
    if (tier.at("purge_pending") == true) table.AddNote("purge", "not yet erased here");
    table.AddNote("reads", ReadSpeedText(tier));
    if (Number(tier, "kept_bytes") > 0) table.AddNote("kept on request", Size(tier, "kept_bytes"));
    if (Number(tier, "unread_namespaces") > 0) {
      table.AddNote("unread, so only sampled",
                    Count(tier, "unread_namespaces") + " of the namespaces");
    }
    table.AddNote("dropped chunks", Pairs(tier.at("dropped_chunks")));
    table.AddNote("errors", Pairs({{"checksum_failures", tier.at("checksum_failures")},
                                   {"io_errors", tier.at("io_errors")},
                                   {"timeouts", tier.at("timeouts")},
                                   {"breaker_trips", tier.at("breaker_trips")}}));
    if (tier.at("breaker") != "closed") table.AddNote("breaker", Text(tier, "breaker"));
    table.AddNote("last error", Text(tier, "last_error"));
  }
  return table.Text();
}

std::string Tenant(const Json& item) {
  const std::string tenant = Printable(item.value("tenant", ""));
  return tenant == kDefaultTenant ? "" : tenant;
}

std::string Scope(const Json& status) {
  if (!status.contains("only_tenant")) return "";
  return absl::StrCat("As tenant ", Text(status, "only_tenant"),
                      " sees it: the counts of the tiers need the admin right.\n");
}

std::string Engines(const Json& status) {
  Table table({"ENGINE", "VERSION", "RANK", "COPY PATH", "REGISTERED"});
  for (const Json& engine : status.at("engines")) {
    table.AddRow({OrDash(Text(engine, "engine")), OrDash(Text(engine, "version")),
                  Count(engine, "rank") + " of " + Count(engine, "ranks"),
                  OrDash(Text(engine, "copy_path")), Size(engine, "registered_bytes")});
    table.AddNote("tenant", Tenant(engine));
    table.AddNote("staged because", Printable(engine.value("copy_path_reason", "")));
    table.AddNote("prefill", Prefill(engine.at("prefill")));
    table.AddNote("last error", Text(engine, "last_error"));
  }
  return table.Text();
}

std::string Namespaces(const Json& status) {
  Table table({"NAMESPACE", "CHUNK", "LOOKUP TOKENS", "HIT TOKENS", "HIT RATE"});
  for (const Json& space : status.at("namespaces")) {
    Cells sizes;
    for (const Json& group : space.at("groups")) sizes.push_back(Size(group, "chunk_bytes"));
    table.AddRow({Text(space, "name"),
                  Count(space, "chunk_tokens") + " tokens, " + absl::StrJoin(sizes, " + "),
                  Count(space, "lookup_tokens"), Count(space, "hit_tokens"),
                  Share(Number(space, "hit_tokens"), Number(space, "lookup_tokens"))});
    table.AddNote("tenant", Tenant(space));
    table.AddNote("fingerprint", Pairs(space.at("fingerprint")));
    table.AddNote("missed tokens", Pairs(space.at("missed_tokens")));
  }
  return table.Text();
}

}  // namespace

absl::StatusOr<std::string> StatusTable(const std::string& status_json) {
  try {
    const Json status = Json::parse(status_json);
    return Scope(status) + Summary(status) + Tiers(status) + Engines(status) + Namespaces(status);
  } catch (const Json::exception& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot read the daemon's status, which may be of another version (",
                     error.what(), "); use --json"));
  }
}

}  // namespace kvloft
