#include "bench/baselines.h"

#include <fcntl.h>
#include <liburing.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "bench/child_process.h"
#include "common/file_io.h"
#include "common/size.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

absl::StatusOr<UniqueFd> CreateNamelessFile(const std::string& folder, uint64_t size_bytes) {
  std::string path = folder + "/kvloft-bench-XXXXXX";
  UniqueFd fd(mkostemp(path.data(), O_CLOEXEC));
  if (!fd.valid()) return ErrnoError("cannot create a file in ", folder);
  unlink(path.c_str());
  if (ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0) return ErrnoError(path);
  return fd;
}

absl::Status OutOfSpaceError(const std::string& folder, uint64_t size_bytes) {
  const absl::Status error = ErrnoError("cannot take ", FormatSize(size_bytes), " in ", folder);
  return absl::ResourceExhaustedError(absl::StrCat(error.message(), "; lower --size"));
}

// Returns the memory for the piece that begins `at` bytes into the move.
Bytes PieceAt(const BareFile::Move& move, uint64_t at) {
  const uint64_t pieces = move.memory.size() / move.piece_bytes;
  return move.memory.subspan(at / move.piece_bytes % pieces * move.piece_bytes,
                             std::min(move.piece_bytes, move.size_bytes - at));
}

// Waits for a piece to end. Returns its size, or a negative errno.
int Reap(io_uring& ring, const BareFile::Move& move) {
  io_uring_cqe* done = nullptr;
  if (const int error = io_uring_wait_cqe(&ring, &done); error != 0) return error;
  const int result = done->res;
  const uint64_t at = done->user_data;
  io_uring_cqe_seen(&ring, done);
  if (move.use) move.use(at, PieceAt(move, at));
  return result;
}

// In fio's terse format 3, the seventh field is the KiB read in a second.
absl::StatusOr<absl::Duration> ParseFio(const std::string& output, uint64_t size_bytes) {
  for (const absl::string_view line : absl::StrSplit(output, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ';');
    double kib_per_second = 0;
    if (fields.size() > 6 && fields[0] == "3" && absl::SimpleAtod(fields[6], &kib_per_second) &&
        kib_per_second > 0) {
      return absl::Seconds(size_bytes / (kib_per_second * kKiB));
    }
  }
  return absl::UnknownError("fio reported no bandwidth: " + output.substr(0, 200));
}

// `files` holds the fio options that say what to read.
absl::StatusOr<absl::Duration> RunFio(const std::vector<std::string>& files, bool has_uring,
                                      uint64_t size_bytes, uint64_t piece_bytes, uint32_t depth) {
  std::vector<std::string> command = {"fio",
                                      "--readonly",
                                      "--output-format=terse",
                                      "--terse-version=3",
                                      "--name=read",
                                      "--thread",
                                      "--rw=read",
                                      "--direct=1",
                                      "--invalidate=0",
                                      has_uring ? "--ioengine=io_uring" : "--ioengine=libaio",
                                      "--time_based",
                                      "--ramp_time=250ms",
                                      "--runtime=250ms",
                                      absl::StrCat("--bs=", piece_bytes),
                                      absl::StrCat("--iodepth=", depth)};
  command.insert(command.end(), files.begin(), files.end());
  KVLOFT_ASSIGN_OR_RETURN(const std::unique_ptr<ChildProcess> fio,
                          ChildProcess::Start(std::move(command)));
  const int exit_status = fio->Wait();
  if (exit_status == ChildProcess::kCannotRun) return absl::NotFoundError("fio is not installed");
  if (exit_status != 0) return absl::UnknownError("fio failed: " + fio->Output().substr(0, 200));
  return ParseFio(fio->Output(), size_bytes);
}

}  // namespace

absl::StatusOr<Mapping> MapLikeThePool(const std::string& folder, uint64_t size_bytes) {
  KVLOFT_ASSIGN_OR_RETURN(const UniqueFd fd, CreateNamelessFile(folder, size_bytes));
  KVLOFT_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd.get(), size_bytes));
  madvise(mapping.data(), mapping.size(), MADV_HUGEPAGE);
  // Unlike the memset below, which old kernels need, this reports a full file system without
  // SIGBUS.
  if (madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE) != 0 && errno != EINVAL) {
    return OutOfSpaceError(folder, size_bytes);
  }
  std::memset(mapping.data(), 0, mapping.size());
  MoveToHugePages(mapping.bytes());
  return mapping;
}

absl::StatusOr<Mapping> MapExisting(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!fd.valid()) return ErrnoError("cannot open ", path);
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, FileSize(fd.get()));
  KVLOFT_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd.get(), size_bytes));
  madvise(mapping.data(), mapping.size(), MADV_HUGEPAGE);
  madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE);
  MoveToHugePages(mapping.bytes());
  return mapping;
}

absl::StatusOr<std::unique_ptr<BareFile>> BareFile::Open(const std::string& path) {
  UniqueFd fd(open(path.c_str(), O_RDWR | O_DIRECT | O_CLOEXEC));
  if (!fd.valid() && errno == EINVAL) {
    return absl::UnimplementedError("its file system does not allow O_DIRECT");
  }
  if (!fd.valid()) return ErrnoError("cannot open ", path);
  return absl::WrapUnique(new BareFile(std::move(fd)));
}

BareFile::BareFile(UniqueFd fd) : fd_(std::move(fd)), ring_(std::make_unique<io_uring>()) {
  if (io_uring_queue_init(kMaxDepth, ring_.get(), 0) != 0) ring_ = nullptr;
}

BareFile::~BareFile() {
  if (has_uring()) io_uring_queue_exit(ring_.get());
}

absl::StatusOr<absl::Duration> BareFile::Time(const Move& move) {
  const Stopwatch watch;
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t moved_bytes,
                          has_uring() ? MoveByUring(move) : MoveByThreads(move));
  if (moved_bytes != move.size_bytes) return absl::DataLossError("bare I/O came back short");
  return watch.elapsed();
}

absl::StatusOr<uint64_t> BareFile::MoveByUring(const Move& move) {
  uint64_t moved_bytes = 0;
  uint32_t in_flight = 0;
  for (uint64_t at = 0; at < move.size_bytes || in_flight > 0;) {
    int result = 0;
    if (at < move.size_bytes && in_flight < move.depth) {
      // Pieces are submitted one by one, so that the drive starts while the next piece's pages are
      // being pinned.
      const Bytes piece = PieceAt(move, at);
      io_uring_sqe* const entry = io_uring_get_sqe(ring_.get());
      io_uring_prep_rw(move.write ? IORING_OP_WRITE : IORING_OP_READ, entry, fd_.get(),
                       piece.data(), piece.size(), move.offset_bytes + at);
      entry->user_data = at;
      result = io_uring_submit(ring_.get());
      at += move.piece_bytes;
      ++in_flight;
    } else {
      result = Reap(*ring_, move);
      moved_bytes += std::max(result, 0);
      --in_flight;
    }
    if (result < 0) return absl::UnknownError(absl::StrCat("bare I/O: ", strerror(-result)));
  }
  return moved_bytes;
}

uint64_t BareFile::MoveByThreads(const Move& move) const {
  std::atomic<uint64_t> moved_bytes = 0;
  ThreadPool threads("bench-io", static_cast<int>(move.depth));
  for (uint64_t at = 0; at < move.size_bytes; at += move.piece_bytes) {
    threads.Post([&, at, piece = PieceAt(move, at), offset_bytes = move.offset_bytes + at] {
      moved_bytes += move.write ? pwrite(fd_.get(), piece.data(), piece.size(), offset_bytes)
                                : pread(fd_.get(), piece.data(), piece.size(), offset_bytes);
      if (move.use) move.use(at, piece);
    });
  }
  threads.WaitUntilIdle();
  return moved_bytes;
}

absl::StatusOr<absl::Duration> BareFile::TimeFio(uint64_t size_bytes, uint64_t span_bytes,
                                                 uint64_t piece_bytes, uint32_t depth) {
  return RunFio({absl::StrCat("--filename=/proc/", getpid(), "/fd/", fd_.get()),
                 absl::StrCat("--size=", span_bytes)},
                has_uring(), size_bytes, piece_bytes, depth);
}

absl::StatusOr<absl::Duration> TimeFioOnFolder(const std::string& folder, uint64_t size_bytes,
                                               uint64_t piece_bytes, uint32_t depth) {
  io_uring ring{};
  const bool has_uring = io_uring_queue_init(1, &ring, 0) == 0;
  if (has_uring) io_uring_queue_exit(&ring);
  return RunFio({"--opendir=" + folder, "--file_service_type=roundrobin:8"}, has_uring, size_bytes,
                piece_bytes, depth);
}

}  // namespace kvloft::bench
