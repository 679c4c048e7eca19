// The simulated machine's processor and clocks. Every thread of the code under test is a fiber of
// one real thread. The dice choose which one runs, at each lock, wait and file operation, and time
// passes only as they say. libc.cc connects the code under test to this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "absl/time/time.h"

namespace kvloft::simulation {

using ThreadId = size_t;

struct Pace {
  // The odds against losing the processor at a lock, and against then losing it for milliseconds.
  uint64_t switch_odds = 0;
  uint64_t stall_odds = 0;
  // The process is killed at this step, wherever its threads are.
  uint64_t fatal_step = UINT64_MAX;
};

// Runs `main` and the threads that it starts. False if the process was killed: then no destructor
// has run, and its descriptors are closed. A deadlock or an endless wait is a violation.
bool RunProcess(const Pace& pace, std::function<void()> main);
// Kills the process a few steps from now.
void KillWithin(uint64_t steps);

ThreadId StartThread(std::function<void()> body);
void JoinThread(ThreadId thread);
// 0 outside RunProcess.
ThreadId ThisThread();

// A point at which another thread may run.
void Step();
void Sleep(absl::Duration duration);
// Until `channel` is woken, or false once Uptime() has reached `deadline`.
bool Wait(const void* channel, absl::Duration deadline = absl::InfiniteDuration());
void WakeOne(const void* channel);
void WakeAll(const void* channel);

absl::Duration Uptime();
absl::Time WallTime();
// What the wall clock would read if it had never been set back.
absl::Time LatestWallTime();
// Both clocks leap forward, as when the machine is suspended.
void Suspend(absl::Duration duration);
// The wall clock alone is set, forward or back.
void StepWallClock(absl::Duration step);

// Counts the steps of all processes so far.
uint64_t Steps();

}  // namespace kvloft::simulation
