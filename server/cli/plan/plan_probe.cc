#include "server/cli/plan/plan_probe.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/id.h"
#include "common/log.h"
#include "common/status.h"
#include "server/tiers/s3/s3_type.h"

namespace kvloft {
namespace {

constexpr std::array kStopSignals = {SIGINT, SIGTERM, SIGHUP};
std::atomic<bool> interrupted = false;

// A signal that is being ignored, as under nohup, stays ignored.
void SetStopHandler(void (*handler)(int)) {
  for (const int signal : kStopSignals) {
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

// Scratch storage in a bucket, with one object for each block.
class ScratchObjects final : public plan::Scratch {
 public:
  ScratchObjects(ObjectStore& store, std::string prefix)
      : store_(store), prefix_(std::move(prefix)) {}

  ~ScratchObjects() override {
    for (uint64_t block = 0; block < blocks_; ++block) {
      const absl::Status deleted = store_.Delete(absl::StrCat(prefix_, block));
      if (deleted.ok()) continue;
      if (wrote_) LogWarning("delete the objects ", prefix_, "* by hand: ", deleted.message());
      return;
    }
  }

  absl::Status Write(uint64_t block, ConstBytes bytes) override {
    if (interrupted) return absl::CancelledError("interrupted");
    blocks_ = std::max(blocks_, block + 1);  // Even a write that fails may have created the object.
    KVLOFT_RETURN_IF_ERROR(store_.Put(absl::StrCat(prefix_, block), {bytes}));
    wrote_ = true;
    return absl::OkStatus();
  }

  absl::Status Read(uint64_t block, Bytes bytes) override {
    if (interrupted) return absl::CancelledError("interrupted");
    return store_.Get(absl::StrCat(prefix_, block), 0, {bytes});
  }

 private:
  ObjectStore& store_;
  const std::string prefix_;
  uint64_t blocks_ = 0;
  bool wrote_ = false;
};

absl::StatusOr<plan::StorageSpeed> ProbeBucket(const TierConfig& config, uint64_t block_bytes,
                                               const plan::ProbeOptions& options) {
  KVLOFT_ASSIGN_OR_RETURN(const S3Store store, OpenBucket(config));
  SetStopHandler([](int) { interrupted = true; });
  const absl::Cleanup restore = [] { SetStopHandler(SIG_DFL); };
  const std::string folder = "plan-scratch/" + BootId::Random().Hex();
  const auto open = [&](size_t job) -> absl::StatusOr<std::unique_ptr<plan::Scratch>> {
    return std::make_unique<ScratchObjects>(*store.objects, absl::StrCat(folder, "/", job, "-"));
  };
  return ProbeStorage(config.name, open, block_bytes, options);
}

}  // namespace

absl::StatusOr<plan::StorageSpeed> ProbeTier(const TierConfig& config, uint64_t block_bytes,
                                             const plan::ProbeOptions& options) {
  const std::vector<std::string> folders = config.Texts("path");
  if (folders.empty()) return ProbeBucket(config, block_bytes, options);
  const auto open = [&](size_t job) {
    return plan::ScratchInFolder(folders[job % folders.size()]);
  };
  return ProbeStorage(config.name, open, block_bytes, options);
}

}  // namespace kvloft
