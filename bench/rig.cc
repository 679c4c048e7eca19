#include "bench/rig.h"

#include <optional>
#include <utility>

#include "common/size.h"
#include "common/status.h"

namespace kvloft::bench {

absl::StatusOr<Rig> Rig::Start(const ScratchOptions& options, const ChunkSets& sets) {
  KVLOFT_ASSIGN_OR_RETURN(auto daemon, ScratchDaemon::Start(options));
  KVLOFT_ASSIGN_OR_RETURN(auto memory, PagedMemory::Create(sets, options.threads));
  KVLOFT_ASSIGN_OR_RETURN(Engine engine, Engine::Attach(daemon->address(), std::move(memory)));
  return Rig(std::move(daemon), std::move(engine));
}

absl::StatusOr<TierCounters> Rig::Counters(size_t tier) const {
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<TierCounters> tiers, ReadTierCounters(client()));
  return tiers[tier];
}

absl::StatusOr<absl::Duration> Rig::TimeStore(uint32_t set, absl::Duration* cpu) const {
  const Prefix prefix = sets().Whole(set);
  memory().Fill(prefix);
  const absl::Duration cpu_before = daemon_->CpuTime();
  KVLOFT_ASSIGN_OR_RETURN(const absl::Duration time, engine_.TimeStore(prefix));
  KVLOFT_RETURN_IF_ERROR(client().Drain());
  if (cpu != nullptr) *cpu = daemon_->CpuTime() - cpu_before;
  return time;
}

absl::StatusOr<absl::Duration> Rig::TimeLoad(uint32_t set, size_t tier, absl::Duration* cpu) const {
  const Prefix prefix = sets().Whole(set);
  absl::Duration time;
  KVLOFT_RETURN_IF_ERROR(ExpectFrom(tier, [&]() -> absl::StatusOr<Loaded> {
    memory().Erase(prefix);
    const absl::Duration cpu_before = daemon_->CpuTime();
    KVLOFT_ASSIGN_OR_RETURN(time, engine_.TimeLookupAndLoad(prefix));
    if (cpu != nullptr) *cpu = daemon_->CpuTime() - cpu_before;
    return Loaded{sets().chunks, sets().size_bytes()};
  }));
  KVLOFT_RETURN_IF_ERROR(memory().Check(prefix));
  return time;
}

absl::Status Rig::ExpectFrom(size_t tier, absl::FunctionRef<absl::StatusOr<Loaded>()> load) const {
  KVLOFT_ASSIGN_OR_RETURN(const TierCounters before, Counters(tier));
  const std::optional<uint64_t> drive_before = daemon_->BytesReadFromDrives();
  KVLOFT_ASSIGN_OR_RETURN(const Loaded loaded, load());
  KVLOFT_ASSIGN_OR_RETURN(const TierCounters after, Counters(tier));
  const uint64_t hits = after.hit_tokens - before.hit_tokens;
  const uint64_t read_bytes = after.read_bytes - before.read_bytes;
  if (hits != loaded.chunks || read_bytes < loaded.size_bytes) {
    return absl::UnknownError(absl::StrCat("the timing is void: of ", loaded.chunks,
                                           " chunks, tier '", after.name, "' had ", hits,
                                           " and read ", FormatSize(read_bytes)));
  }
  if (after.type == "disk" && drive_before &&
      daemon_->BytesReadFromDrives() < *drive_before + loaded.size_bytes) {
    return absl::UnknownError(
        "the timing is void: the kernel saw fewer bytes come from a drive than were loaded; choose "
        "a --disk-path on a local drive");
  }
  return absl::OkStatus();
}

}  // namespace kvloft::bench
