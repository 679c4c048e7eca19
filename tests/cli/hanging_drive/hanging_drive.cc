// Preloaded into a daemon with io=threads, this makes the folder $KVLOFT_TEST_DRIVE a faulty drive.
// Its reads and writes sleep in the kernel while FOLDER.hang is locked, and fail while FOLDER.fail
// exists. While FOLDER.sectors exists, it has sectors of 16 KiB. With $KVLOFT_TEST_EAGAIN and
// io_uring, every third read or write ends in EAGAIN.
#include <dlfcn.h>
#include <fcntl.h>
#include <liburing.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

constexpr size_t kLargeSectorBytes = 16384;

bool MayPass(int fd, size_t size_bytes, off_t offset_bytes) {
  const char* const drive = std::getenv("KVLOFT_TEST_DRIVE");
  if (drive == nullptr) return true;
  const std::string folder = drive;
  std::error_code ignored;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  if (path.parent_path() != folder) return true;
  if (const int lock = open((folder + ".hang").c_str(), O_RDONLY | O_CLOEXEC); lock >= 0) {
    flock(lock, LOCK_SH);
    close(lock);
  }
  if (access((folder + ".sectors").c_str(), F_OK) == 0 && (fcntl(fd, F_GETFL) & O_DIRECT) != 0 &&
      (size_bytes | offset_bytes) % kLargeSectorBytes != 0) {
    errno = EINVAL;
    return false;
  }
  if (access((folder + ".fail").c_str(), F_OK) != 0) return true;
  errno = EIO;
  return false;
}

}  // namespace

ssize_t Read(int fd, void* bytes, size_t size_bytes, off_t offset_bytes) asm("pread");
ssize_t Write(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) asm("pwrite");

ssize_t Read(int fd, void* bytes, size_t size_bytes, off_t offset_bytes) {
  return MayPass(fd, size_bytes, offset_bytes)
             ? syscall(SYS_pread64, fd, bytes, size_bytes, offset_bytes)
             : -1;
}

ssize_t Write(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) {
  return MayPass(fd, size_bytes, offset_bytes)
             ? syscall(SYS_pwrite64, fd, bytes, size_bytes, offset_bytes)
             : -1;
}

int SubmitAndWait(io_uring* ring, unsigned count) asm("io_uring_submit_and_wait");

int SubmitAndWait(io_uring* ring, unsigned count) {
  static const auto real =
      reinterpret_cast<decltype(&SubmitAndWait)>(dlsym(RTLD_NEXT, "io_uring_submit_and_wait"));
  static std::atomic<int> ended = 0;
  const int submitted = real(ring, count);
  if (std::getenv("KVLOFT_TEST_EAGAIN") == nullptr || io_uring_cq_ready(ring) == 0)
    return submitted;
  io_uring_cqe* const entry = &ring->cq.cqes[*ring->cq.khead & *ring->cq.kring_mask];
  if (entry->user_data != 0 && ++ended % 3 == 0) {
    entry->res = -EAGAIN;
    std::fputs("answering EAGAIN\n", stderr);
  }
  return submitted;
}
