// Preloaded into a daemon with io=threads, this makes the folder $KVLOFT_TEST_DRIVE a faulty drive.
// Its reads and writes sleep in the kernel while FOLDER.hang is locked, and fail while FOLDER.fail
// exists.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

bool MayPass(int fd) {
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
  if (access((folder + ".fail").c_str(), F_OK) != 0) return true;
  errno = EIO;
  return false;
}

}  // namespace

ssize_t Read(int fd, void* bytes, size_t size_bytes, off_t offset_bytes) asm("pread");
ssize_t Write(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) asm("pwrite");

ssize_t Read(int fd, void* bytes, size_t size_bytes, off_t offset_bytes) {
  return MayPass(fd) ? syscall(SYS_pread64, fd, bytes, size_bytes, offset_bytes) : -1;
}

ssize_t Write(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) {
  return MayPass(fd) ? syscall(SYS_pwrite64, fd, bytes, size_bytes, offset_bytes) : -1;
}
