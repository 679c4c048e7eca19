// Preloaded into the daemon, this is a drive that never finishes a write once start-up is over.
#include <sys/syscall.h>
#include <unistd.h>

ssize_t WriteOrHang(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) asm("pwrite");

ssize_t WriteOrHang(int fd, const void* bytes, size_t size_bytes, off_t offset_bytes) {
  if (gettid() == getpid()) return syscall(SYS_pwrite64, fd, bytes, size_bytes, offset_bytes);
  for (;;) pause();
}
