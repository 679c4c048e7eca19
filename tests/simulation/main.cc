// The simulation: docs/internals/testing.md describes it.
//
//   kvloft-simulation FIRST_SEED SEEDS [JOBS]   runs them, and prints what they exercised
//   kvloft-simulation SEED                      replays one, and prints all that happens

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>

#include "common/id.h"
#include "tests/simulation/fleet/director.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/heap.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/machine/scheduler.h"
#include "tests/simulation/tally.h"
#include "tests/simulation/world.h"

namespace kvloft::simulation {
namespace {

// Simulated time cannot end a loop that takes no step. This is real time.
constexpr unsigned kSecondsForSeed = 120;
// In so many seeds, everything that is counted happens.
constexpr uint64_t kEnoughSeeds = 200;
constexpr uint64_t kLeastHitPercent = 15;

// In a process of its own, so that it starts from the same state whatever ran before it.
[[noreturn]] void PlaySeed(uint64_t seed) {
  alarm(kSecondsForSeed);
  const std::string folder = std::to_string(seed);
  std::filesystem::create_directory(folder);
  std::filesystem::current_path(folder);
  RestartHeap();
  dice.Seed(seed);
  seed % 2 == 0 ? PlayFleet() : PlayWorld();
  Note(kSeeds);
  Note(kSteps, Steps());
  tally->digest += dice.Roll();
  _Exit(0);
}

// Stops at the first seed that fails.
bool PlaySeeds(uint64_t first, uint64_t seeds, uint64_t jobs) {
  std::map<pid_t, uint64_t> playing;
  bool passed = true;
  for (uint64_t next = first; (passed && next < first + seeds) || !playing.empty();) {
    if (passed && next < first + seeds && playing.size() < jobs) {
      const pid_t child = fork();
      if (child < 0) Violation("cannot fork");
      if (child == 0) PlaySeed(next);
      playing[child] = next++;
      continue;
    }
    int status = 0;
    const uint64_t seed = playing.extract(wait(&status)).mapped();
    std::filesystem::remove_all(std::to_string(seed));
    if (status == 0) continue;
    passed = false;
    if (WIFSIGNALED(status)) std::fprintf(stderr, "violation: %s\n", strsignal(WTERMSIG(status)));
    std::fprintf(stderr, "Seed %" PRIu64 " fails. Run with that number alone to replay it.\n",
                 seed);
  }
  return passed;
}

// False if the seeds have proved too little.
bool Report() {
  const auto& counts = tally->counts;
  bool exercised = counts[kLoadedChunks] * 100 >= counts[kAskedChunks] * kLeastHitPercent;
  for (size_t count = 0; count < kCounts; ++count) {
    std::printf("%12" PRIu64 " %s\n", counts[count].load(), kCountNames[count]);
    exercised = exercised && counts[count] > 0;
  }
  std::printf("digest %016" PRIx64 "\n", tally->digest.load());
  if (exercised || counts[kSeeds] < kEnoughSeeds) return true;
  std::fprintf(stderr, "violation: too few hits, or something above never happened\n");
  return false;
}

int Main(int argc, char** argv) {
  if (argc < 2 || argc > 4) {
    std::fprintf(stderr, "Usage: %s FIRST_SEED [SEEDS [JOBS]]\n", argv[0]);
    return 2;
  }
  const auto argument = [&](int i) { return i < argc ? std::strtoull(argv[i], nullptr, 10) : 1; };
  tracing = argc == 2;
  tally = static_cast<Tally*>(
      mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  DigestIdBytes("");  // OpenSSL's first call takes longer than a seed.
  char folder[] = "/dev/shm/kvloft-simulation-XXXXXX";
  if (mkdtemp(folder) == nullptr) Violation("cannot create ", folder);
  std::filesystem::current_path(folder);
  const bool passed = PlaySeeds(argument(1), argument(2), std::max<uint64_t>(argument(3), 1));
  std::filesystem::remove_all(folder);
  return passed && Report() ? 0 : 1;
}

}  // namespace
}  // namespace kvloft::simulation

int main(int argc, char** argv) { return kvloft::simulation::Main(argc, argv); }
