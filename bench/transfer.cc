#include "bench/transfer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "bench/crowds.h"
#include "common/status.h"

namespace kvloft::bench {
namespace {

// The K and V of 16 tokens in one layer. Both models have 8 heads of 128 values in BF16.
constexpr uint64_t kLayerBlockBytes = 64 * kKiB;

struct Geometry {
  ChunkSets shape() const {
    return {.chunk_bytes = kLayerBlockBytes * layers * blocks_per_chunk,
            .layers = layers,
            .blocks_per_chunk = blocks_per_chunk};
  }
  std::string name() const {
    return absl::StrCat(model, ", ", 16 * blocks_per_chunk, "-token chunks");
  }

  const char* model;
  uint32_t layers;
  uint32_t blocks_per_chunk;
};

// The smallest chunk and the largest come first.
constexpr std::array<Geometry, 4> kGeometries = {{{"Qwen3-8B", 36, 1},
                                                  {"Llama 3.1 70B", 80, 16},
                                                  {"Qwen3-8B", 36, 16},
                                                  {"Llama 3.1 70B", 80, 1}}};

// Gathers the daemon's CPU time from a trial's rounds.
class CpuRow {
 public:
  CpuRow(const std::string& work, uint64_t size_bytes)
      : row_{.name = "CPU time, " + work, .unit = "s/GB"}, size_bytes_(size_bytes) {}

  void Add(absl::Duration cpu) {
    if (std::exchange(warm_, true)) {
      row_.ours.push_back(absl::ToDoubleSeconds(cpu) * 1e9 / size_bytes_);
    }
  }

  template <typename Trials>
  Trial Watch(Trials& trials, absl::StatusOr<absl::Duration> (Trials::*move)(absl::Duration*)) {
    return [this, &trials, move] {
      absl::Duration cpu;
      absl::StatusOr<absl::Duration> time = (trials.*move)(&cpu);
      Add(cpu);
      return time;
    };
  }

  const Comparison& row() const { return row_; }

 private:
  Comparison row_;
  const uint64_t size_bytes_;
  bool warm_ = false;  // The first round is a warm-up, and is left out.
};

Comparisons MeasurePool(const TransferOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(PoolTrials trials, PoolTrials::Start(options.machine, sets));
  CpuRow load_cpu("pool load", sets.size_bytes());
  CpuRow store_cpu("pool store", sets.size_bytes());
  CpuRow checksum_cpu("checksum", sets.size_bytes());
  KVLOFT_ASSIGN_OR_RETURN(Comparison load,
                          Compare({"pool load", "memcpy", load_cpu.Watch(trials, &PoolTrials::Load),
                                   [&] { return trials.BareLoad(); }},
                                  sets.size_bytes(), options.rounds));
  KVLOFT_ASSIGN_OR_RETURN(Comparison store, Compare({"pool store", "memcpy",
                                                     store_cpu.Watch(trials, &PoolTrials::Store),
                                                     [&] { return trials.BareStore(); }},
                                                    sets.size_bytes(), options.rounds));
  for (uint32_t round = 0; round <= options.rounds; ++round) {
    checksum_cpu.Add(trials.TimeChecksums());
  }
  load.at_least = 0.95;
  store.at_least = 0.85;
  return std::vector{load, store, load_cpu.row(), store_cpu.row(), checksum_cpu.row()};
}

Comparisons MeasureDisk(const TransferOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(ReadTrials trials,
                          ReadTrials::Start(options.machine, sets, sets.size_bytes()));
  CpuRow cpu("disk load", sets.size_bytes());
  Contest contest{"disk load", trials.drive().name(), cpu.Watch(trials, &ReadTrials::Load),
                  [&] { return trials.BareRead(); },
                  [&] { return trials.drive().TimeFio(ReadTrials::kSets); }};
  const absl::Status fio = contest.fio().status();
  if (!fio.ok()) contest.fio = nullptr;
  KVLOFT_ASSIGN_OR_RETURN(Comparison row, Compare(contest, sets.size_bytes(), options.rounds));
  row.at_least = 0.9;
  row.note = std::string(fio.message());
  return std::vector{row, cpu.row()};
}

// Measures the least work that a load needs. Where the drive itself competes for memory bandwidth,
// no load reaches the rate of a bare read.
Comparisons MeasureLeastLoad(const TransferOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(ReadTrials trials,
                          ReadTrials::Start(options.machine, sets, sets.size_bytes()));
  KVLOFT_ASSIGN_OR_RETURN(
      Comparison row,
      Compare({"read, checksum and copy without kvloft", trials.drive().name(),
               [&] { return trials.BareLoad(); }, [&] { return trials.BareRead(); }},
              sets.size_bytes(), options.rounds));
  return std::vector{row};
}

Comparisons MeasureStream(const TransferOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(ReadTrials trials,
                          ReadTrials::Start(options.machine, sets, sets.size_bytes() / 8));
  KVLOFT_ASSIGN_OR_RETURN(
      Comparison row, Compare({"disk load, small pool", trials.drive().name(),
                               [&] { return trials.Load(); }, [&] { return trials.BareRead(); }},
                              sets.size_bytes(), options.rounds));
  row.at_least = 0.85;
  return std::vector{row};
}

Comparisons MeasureCascade(const TransferOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(WriteTrials trials, WriteTrials::Start(options.machine, sets));
  CpuRow cpu("cascade", sets.size_bytes());
  Comparison wear{.name = "bytes written per byte", .unit = "", .at_most = 1.05};
  const auto cascade = [&]() -> absl::StatusOr<absl::Duration> {
    KVLOFT_ASSIGN_OR_RETURN(const WriteTrials::Written written, trials.Store());
    cpu.Add(written.cpu);
    if (written.drive_bytes) wear.ours.push_back(1.0 * *written.drive_bytes / sets.size_bytes());
    return written.time;
  };
  KVLOFT_ASSIGN_OR_RETURN(Comparison row, Compare({"cascade", trials.drive().name(), cascade,
                                                   [&] { return trials.BareWrite(); }},
                                                  sets.size_bytes(), options.rounds));
  KVLOFT_RETURN_IF_ERROR(trials.CheckBytes());
  row.at_least = 0.95;
  if (wear.ours.empty()) wear.note = "this kernel does not count a process's writes";
  return std::vector{row, wear, cpu.row()};
}

struct Part {
  const char* name;
  const char* first_row;
  absl::Span<const Geometry> geometries;
  uint64_t TransferOptions::* size_bytes;
  Comparisons (*measure)(const TransferOptions&, const ChunkSets&);
};

Comparisons MeasureBehindLarge(const TransferOptions& options, const ChunkSets& sets) {
  return MeasureBehind(options, sets, kGeometries[0].shape());
}

constexpr auto kMove = &TransferOptions::size_bytes;
constexpr auto kPrefix = &TransferOptions::prefix_bytes;
constexpr absl::Span<const Geometry> kSmallest(kGeometries.data(), 1);
constexpr absl::Span<const Geometry> kExtremes(kGeometries.data(), 2);
constexpr std::array<Part, 9> kParts = {{
    {"pool", "pool load", {kGeometries.data(), kGeometries.size()}, kMove, MeasurePool},
    {"disk", "disk load", kExtremes, kPrefix, MeasureDisk},
    {"least", "read, checksum and copy without kvloft", kSmallest, kPrefix, MeasureLeastLoad},
    {"stream", "disk load, small pool", kExtremes, kPrefix, MeasureStream},
    {"cascade", "cascade", kExtremes, kMove, MeasureCascade},
    {"saturated", "p99 of disk loads, cascade saturated", kSmallest, kPrefix, MeasureSaturated},
    {"behind", "small load behind a large one", kExtremes, kPrefix, MeasureBehindLarge},
    {"clients", "64 clients", kSmallest, kPrefix, MeasureClients},
    {"idle", "idle", kSmallest, kMove, MeasureIdle},
}};

absl::Status MeasurePart(const Part& part, const Geometry& geometry, const TransferOptions& options,
                         std::vector<Comparison>& rows) {
  const ChunkSets sets = geometry.shape().Within(options.*part.size_bytes);
  Comparisons measured =
      sets.chunks > 0 ? part.measure(options, sets)
                      : absl::UnimplementedError("a chunk is larger than --size or --prefix");
  // Ctrl-C also reaches the daemon, so report the interrupt rather than the failure that it caused.
  KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
  if (absl::IsUnimplemented(measured.status())) {
    measured = std::vector{
        Comparison{.name = part.first_row, .note = std::string(measured.status().message())}};
  }
  KVLOFT_RETURN_IF_ERROR(WithContext(geometry.name(), measured.status()));
  for (Comparison& row : *measured) {
    // CPU time for each byte hardly depends on the chunk size, so only the first geometry reports
    // it.
    if (row.unit == "s/GB" && &geometry != kGeometries.data()) continue;
    row.case_name = geometry.name();
    // Insert the row next to the others of the same name.
    const auto last = std::ranges::find(rows.rbegin(), rows.rend(), row.name, &Comparison::name);
    rows.insert(last == rows.rend() ? rows.end() : last.base(), std::move(row));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> TransferParts() {
  std::vector<std::string> names(kParts.size());
  std::ranges::transform(kParts, names.begin(), &Part::name);
  return names;
}

absl::StatusOr<std::vector<Comparison>> MeasureTransfers(const TransferOptions& options) {
  const uint64_t least_bytes = kGeometries[0].shape().chunk_bytes;
  if (std::min(options.size_bytes, options.prefix_bytes) < least_bytes) {
    return InvalidArgument("--size and --prefix must hold a chunk of ", FormatSize(least_bytes));
  }
  KVLOFT_RETURN_IF_ERROR(CheckFolders(options.machine));
  CatchInterrupts();
  std::vector<Comparison> rows;
  for (const Part& part : kParts) {
    if (!options.only.empty() && std::ranges::count(options.only, part.name) == 0) continue;
    for (const Geometry& geometry : part.geometries) {
      KVLOFT_RETURN_IF_ERROR(MeasurePart(part, geometry, options, rows));
    }
  }
  return rows;
}

}  // namespace kvloft::bench
