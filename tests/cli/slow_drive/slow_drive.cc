// Preloaded into the daemon, this is a file system that serves 16 large reads at a time. Each takes
// as many milliseconds as the file named by $SLOW_DRIVE_FILE says at that moment.
#include <semaphore.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>

namespace {

constexpr ssize_t kLargeBytes = 1 << 20;
sem_t free_slots;
[[gnu::constructor]] void OpenSlots() { sem_init(&free_slots, 0, 16); }

std::chrono::milliseconds ReadTime() {
  int milliseconds = 0;
  if (const char* path = std::getenv("SLOW_DRIVE_FILE")) std::ifstream(path) >> milliseconds;
  return std::chrono::milliseconds(milliseconds);
}

}  // namespace

ssize_t ReadSlowly(int fd, const iovec* parts, int count, off_t offset_bytes) asm("preadv");

ssize_t ReadSlowly(int fd, const iovec* parts, int count, off_t offset_bytes) {
  TEMP_FAILURE_RETRY(sem_wait(&free_slots));
  const auto end = std::chrono::steady_clock::now() + ReadTime();
  const ssize_t read_bytes = syscall(SYS_preadv, fd, parts, count, offset_bytes, 0);
  if (read_bytes >= kLargeBytes) std::this_thread::sleep_until(end);
  sem_post(&free_slots);
  return read_bytes;
}
