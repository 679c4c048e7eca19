#include "bench/contend.h"

#include <csignal>
#include <istream>
#include <map>
#include <ostream>
#include <string>

#include "bench/comparison.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft::bench {
namespace {

constexpr ChunkSets kLookedUp{4 * kKiB, 256};

absl::StatusOr<absl::Duration> TimeLookups(const Rig& rig) {
  constexpr int kCalls = 20;
  const Prefix prefix = kLookedUp.Whole(0);
  absl::Duration sum;
  for (int call = 0; call < kCalls; ++call) {
    KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, rig.engine().TimeLookup(prefix));
    sum += time;
  }
  return sum / kCalls;
}

absl::StatusOr<absl::Duration> TimeStoreToDisk(WriteTrials& trials) {
  KVLOFT_ASSIGN_OR_RETURN(const WriteTrials::Written written, trials.Store());
  return written.time;
}

absl::Status AnswerLines(const std::map<std::string, Trial>& moves, std::istream& input,
                         std::ostream& output) {
  // The driving process ends this one by closing its input, even after a signal.
  std::signal(SIGPIPE, SIG_IGN);
  output << "ready\n" << std::flush;
  for (std::string line; std::getline(input, line);) {
    KVLOFT_RETURN_IF_ERROR(CheckNotInterrupted());
    const auto move = moves.find(line);
    if (move == moves.end()) return InvalidArgument("'", line, "' names no move");
    const absl::StatusOr<absl::Duration> time = move->second();
    if (!time.ok()) return WithContext(line, time.status());
    output << absl::ToDoubleSeconds(*time) << "\n" << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Contend(const ContendOptions& options, std::istream& input, std::ostream& output) {
  const Machine& machine = options.machine;
  const ChunkSets sets{options.block_bytes * options.layers * options.blocks_per_chunk,
                       options.chunks, options.layers, options.blocks_per_chunk};
  if (options.block_bytes == 0 || options.block_bytes % (4 * kKiB) != 0) {
    return InvalidArgument("--block-bytes must be a multiple of 4 KiB, for O_DIRECT");
  }
  KVLOFT_RETURN_IF_ERROR(CheckFolders(machine));
  CatchInterrupts();
  KVLOFT_ASSIGN_OR_RETURN(PoolTrials pool, PoolTrials::Start(machine, sets));
  KVLOFT_ASSIGN_OR_RETURN(const Rig index, StartRig(machine, kLookedUp, kLookedUp.size_bytes(), 0));
  KVLOFT_RETURN_IF_ERROR(index.TimeStore(0).status());
  absl::StatusOr<ReadTrials> reads = ReadTrials::Start(machine, sets, sets.size_bytes());
  absl::StatusOr<WriteTrials> writes = WriteTrials::Start(machine, sets);
  return AnswerLines(
      {{"pool load", [&] { return pool.Load(); }},
       {"pool store", [&] { return pool.Store(); }},
       {"memcpy load", [&] { return pool.BareLoad(); }},
       {"memcpy store", [&] { return pool.BareStore(); }},
       {"lookup", [&] { return TimeLookups(index); }},
       {"disk load", [&] { return reads.ok() ? reads->Load() : reads.status(); }},
       {"bare read", [&] { return reads.ok() ? reads->BareRead() : reads.status(); }},
       {"disk store", [&] { return writes.ok() ? TimeStoreToDisk(*writes) : writes.status(); }},
       {"bare write", [&] { return writes.ok() ? writes->BareWrite() : writes.status(); }}},
      input, output);
}

}  // namespace kvloft::bench
