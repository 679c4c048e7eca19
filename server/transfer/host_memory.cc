#include "server/transfer/host_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <vector>

#include "common/file_io.h"
#include "common/status.h"
#include "server/transfer/host_copy.h"

namespace kvloft {
namespace {

class HostMemory final : public EngineMemory {
 public:
  HostMemory(std::vector<Mapping> mappings, std::vector<Bytes> regions, ThreadPool& workers,
             std::string staging_reason)
      : mappings_(std::move(mappings)),
        regions_(std::move(regions)),
        workers_(workers),
        staging_reason_(std::move(staging_reason)) {
    for (const Bytes& region : regions_) region_sizes_.push_back(region.size());
  }

  ~HostMemory() override {
    Unmapped on_unmapped = TakeOnUnmapped();
    if (mappings_.empty()) {
      on_unmapped();
      return;
    }
    // Unmapping gigabytes takes too long for an RPC thread, which may be the one that runs this.
    workers_.Post(
        [mappings = std::move(mappings_), on_unmapped = std::move(on_unmapped)]() mutable {
          mappings.clear();
          on_unmapped();
        });
  }

  absl::string_view copy_path() const override {
    return staging_reason_.empty() ? "host" : "staged";
  }
  absl::string_view copy_path_reason() const override { return staging_reason_; }
  uint64_t batch_bytes() const override { return kHostStepBytes; }
  // It is a multiple of the threads, because batches in flight tend to end together, and a store
  // gives each batch a single thread.
  int batches_in_flight() const override { return 2 * workers_.threads(); }
  absl::Span<const uint64_t> region_sizes() const override { return region_sizes_; }

  void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) override {
    workers_.Post(StartHostCopy(workers_, MovesOf(direction, ranges), CopyThreads::kAll, nullptr,
                                std::move(done)));
  }

  void CopyAndShow(Direction direction, std::vector<CopyRange> ranges, Show show,
                   Done done) override {
    workers_.Post(StartHostCopy(workers_, MovesOf(direction, ranges), CopyThreads::kOne,
                                std::move(show), std::move(done)));
  }

  Step CopyFromThisThread(std::vector<CopyRange> ranges, CopyThreads threads, Done done) override {
    return StartHostCopy(workers_, MovesOf(Direction::kToEngine, ranges), threads, nullptr,
                         std::move(done));
  }

 private:
  std::vector<HostMove> MovesOf(Direction direction, absl::Span<const CopyRange> ranges) const {
    std::vector<HostMove> moves;
    moves.reserve(ranges.size());
    for (const CopyRange& range : ranges) {
      std::byte* engine = regions_[range.region].data() + range.region_offset_bytes;
      moves.push_back(direction == Direction::kToEngine
                          ? HostMove{engine, range.host, range.size_bytes}
                          : HostMove{range.host, engine, range.size_bytes});
    }
    return moves;
  }

  std::vector<Mapping> mappings_;
  const std::vector<Bytes> regions_;
  std::vector<uint64_t> region_sizes_;
  ThreadPool& workers_;
  const std::string staging_reason_;
};

absl::StatusOr<Mapping> MapSealed(int fd) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return InvalidArgument("it could shrink under the daemon; use a memfd with F_SEAL_SHRINK");
  }
  // The owner of a hugetlb file could punch out a page. With no huge page free, a copy would then
  // raise SIGBUS.
  if (struct statfs info{}; fstatfs(fd, &info) != 0 || info.f_type == HUGETLBFS_MAGIC) {
    return InvalidArgument("its pages could vanish under the daemon; leave out MFD_HUGETLB");
  }
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(fd));
  absl::StatusOr<Mapping> mapping = Mapping::OfFile(fd, size_bytes);
  if (!mapping.ok()) {
    return InvalidArgument(mapping.status().message(), "; it must be writable and not empty");
  }
  return mapping;
}

}  // namespace

absl::StatusOr<std::shared_ptr<EngineMemory>> MapHostMemory(absl::Span<const UniqueFd> descriptors,
                                                            absl::Span<const HostRegion> regions,
                                                            ThreadPool& workers,
                                                            std::string staging_reason) {
  std::vector<Mapping> mappings;
  for (const UniqueFd& descriptor : descriptors) {
    absl::StatusOr<Mapping> mapping = MapSealed(descriptor.get());
    if (!mapping.ok()) {
      return WithContext(absl::StrCat("descriptor ", mappings.size()), mapping.status());
    }
    mappings.push_back(*std::move(mapping));
  }
  std::vector<Bytes> spans;
  for (const HostRegion& region : regions) {
    if (region.descriptor_index >= mappings.size()) {
      return InvalidArgument("region ", spans.size(), " names descriptor ", region.descriptor_index,
                             " but ", mappings.size(), " were sent");
    }
    const Bytes file = mappings[region.descriptor_index].bytes();
    if (region.offset_bytes > file.size() ||
        region.size_bytes > file.size() - region.offset_bytes) {
      return InvalidArgument("region ", spans.size(), " runs past the end of its ", file.size(),
                             " bytes of shared memory");
    }
    spans.push_back(file.subspan(region.offset_bytes, region.size_bytes));
  }
  return std::make_shared<HostMemory>(std::move(mappings), std::move(spans), workers,
                                      std::move(staging_reason));
}

std::shared_ptr<EngineMemory> BorrowHostMemory(Bytes bytes, ThreadPool& workers) {
  return std::make_shared<HostMemory>(std::vector<Mapping>(), std::vector{bytes}, workers, "");
}

}  // namespace kvloft
