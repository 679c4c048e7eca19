// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "tests/simulation/machine/scheduler.h"

#include <execinfo.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csetjmp>
#include <utility>
#include <vector>

#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"

namespace kvloft::simulation {
namespace {

constexpr size_t kMaxThreads = 256;
constexpr size_t kStackBytes = size_t{256} << 10;
constexpr int64_t kNever = INT64_MAX;
constexpr int64_t kStepNanos = 1000;
// Some fifty times what the busiest process takes.
constexpr uint64_t kMaxStepsOfProcess = 1'000'000;

struct Thread {
  std::function<void()> body;
  jmp_buf context;
  bool started = false;
  bool ended = false;
  bool timed_out = false;
  const void* channel = nullptr;
  int64_t deadline_nanos = kNever;
};

// Thread 0 is the real one, which waits in RunProcess.
struct Process {
  Pace pace;
  std::vector<Thread*> threads;
  std::vector<ThreadId> runnable;
  std::vector<ThreadId> waiting;
  size_t unended = 0;
  int64_t next_deadline_nanos = kNever;
  uint64_t steps = 0;
  bool hangs = false;
};

Process* process = nullptr;
ThreadId current = 0;
uint64_t all_steps = 0;
int64_t uptime_nanos = 1'000'000'000;
absl::Time boot_time = absl::FromUnixSeconds(1'800'000'000);
absl::Time latest_boot_time = boot_time;

// Each process uses the same stacks again.
char* StackOf(ThreadId thread) {
  static void* const stacks = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  return static_cast<char*>(stacks) + thread * kStackBytes;
}

void RunThread();

// Only a thread's start takes setcontext, which makes a system call.
[[noreturn]] void Resume(ThreadId id) {
  current = id;
  Thread& thread = *process->threads[id];
  if (std::exchange(thread.started, true)) _longjmp(thread.context, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = StackOf(id), .ss_size = kStackBytes};
  makecontext(&start, RunThread, 0);
  setcontext(&start);
  std::abort();
}

// A trace ends with the stack of each thread that waits, for c++filt.
[[noreturn]] void Hang() {
  process->hangs = true;
  Trace("waits in:");
  std::array<void*, 32> frames{};
  const int depth = tracing ? backtrace(frames.data(), frames.size()) : 0;
  backtrace_symbols_fd(frames.data(), depth, STDERR_FILENO);
  std::erase(process->waiting, current);
  if (!process->waiting.empty()) Resume(process->waiting.back());
  Violation("a hang: the process does not come to an end");
}

void SwitchTo(ThreadId id) {
  const int saved_errno = errno;
  if (_setjmp(process->threads[current]->context) == 0) Resume(id);
  if (process->hangs) Hang();
  errno = saved_errno;
}

template <typename Predicate>
void WakeIf(Predicate wakes) {
  std::erase_if(process->waiting, [&](ThreadId id) {
    if (!wakes(*process->threads[id])) return false;
    process->runnable.push_back(id);
    return true;
  });
}

void FireTimers() {
  if (uptime_nanos < process->next_deadline_nanos) return;
  process->next_deadline_nanos = kNever;
  WakeIf([](Thread& thread) {
    thread.timed_out = thread.deadline_nanos <= uptime_nanos;
    if (!thread.timed_out) {
      process->next_deadline_nanos = std::min(process->next_deadline_nanos, thread.deadline_nanos);
    }
    return thread.timed_out;
  });
}

void CountStep() {
  ++all_steps;
  uptime_nanos += kStepNanos;
  if (++process->steps >= process->pace.fatal_step) Resume(0);
  if (process->steps > kMaxStepsOfProcess) Hang();
}

// The caller has put itself on one of the lists, or has ended.
void RunAnother() {
  CountStep();
  FireTimers();
  std::vector<ThreadId>& runnable = process->runnable;
  while (runnable.empty()) {
    if (process->next_deadline_nanos == kNever) Hang();
    uptime_nanos = process->next_deadline_nanos;
    FireTimers();
  }
  std::swap(runnable[dice.Below(runnable.size())], runnable.back());
  const ThreadId next = runnable.back();
  runnable.pop_back();
  if (next != current) SwitchTo(next);
}

void RunThread() {
  Thread& thread = *process->threads[current];
  std::exchange(thread.body, nullptr)();
  thread.ended = true;
  WakeAll(&thread);
  if (--process->unended == 0) Resume(0);
  RunAnother();
}

}  // namespace

bool RunProcess(const Pace& pace, std::function<void()> main) {
  const int first_descriptor = dup(STDERR_FILENO);
  close(first_descriptor);
  process = new Process{.pace = pace, .threads = {new Thread{.started = true}}};
  StartThread(std::move(main));
  process->runnable.clear();
  SwitchTo(1);
  const bool ended = std::exchange(process, nullptr)->unended == 0;
  closefrom(first_descriptor);
  return ended;
}

void KillWithin(uint64_t steps) {
  process->pace.fatal_step =
      std::min(process->pace.fatal_step, process->steps + 1 + dice.Below(steps));
}

ThreadId StartThread(std::function<void()> body) {
  const ThreadId id = process->threads.size();
  if (id == kMaxThreads) Violation("the process has started ", id, " threads");
  process->threads.push_back(new Thread{.body = std::move(body)});
  process->runnable.push_back(id);
  ++process->unended;
  return id;
}

void JoinThread(ThreadId thread) {
  const Thread& joined = *process->threads[thread];
  while (!joined.ended) Wait(&joined);
}

ThreadId ThisThread() { return current; }

void Step() {
  if (current == 0) return;
  if (!dice.OneIn(process->pace.switch_odds)) return CountStep();
  if (dice.OneIn(process->pace.stall_odds)) return Sleep(absl::Microseconds(dice.Below(5000)));
  process->runnable.push_back(current);
  RunAnother();
}

void Sleep(absl::Duration duration) {
  if (current != 0) Wait(nullptr, Uptime() + duration);
}

bool Wait(const void* channel, absl::Duration deadline) {
  Thread& thread = *process->threads[current];
  thread.channel = channel;
  thread.deadline_nanos = absl::ToInt64Nanoseconds(deadline);  // Infinity becomes kNever.
  thread.timed_out = false;
  process->next_deadline_nanos = std::min(process->next_deadline_nanos, thread.deadline_nanos);
  process->waiting.push_back(current);
  RunAnother();
  return !thread.timed_out;
}

void WakeOne(const void* channel) {
  if (current == 0) return;
  // The last to have come, whose stack is in the processor's cache.
  std::vector<ThreadId>& waiting = process->waiting;
  const auto found = std::find_if(waiting.rbegin(), waiting.rend(), [channel](ThreadId id) {
    return process->threads[id]->channel == channel;
  });
  if (found == waiting.rend()) return;
  process->runnable.push_back(*found);
  waiting.erase(std::next(found).base());
}

void WakeAll(const void* channel) {
  if (current != 0) WakeIf([channel](const Thread& thread) { return thread.channel == channel; });
}

absl::Duration Uptime() { return absl::Nanoseconds(uptime_nanos); }
absl::Time WallTime() { return boot_time + Uptime(); }
absl::Time LatestWallTime() { return latest_boot_time + Uptime(); }
void Suspend(absl::Duration duration) { uptime_nanos += absl::ToInt64Nanoseconds(duration); }
uint64_t Steps() { return all_steps; }

void StepWallClock(absl::Duration step) {
  boot_time += step;
  latest_boot_time = std::max(latest_boot_time, boot_time);
}

}  // namespace kvloft::simulation
