// libFuzzer's entry points, for a binary with one target.

#include <cstdint>
#include <fstream>

#include "tests/fuzz/target.h"

// Only the parser's own sources are instrumented, and a container that other code has grown would
// look poisoned to them.
extern "C" const char* __asan_default_options() {
  return "allow_user_poisoning=0:detect_container_overflow=0:quarantine_size_mb=32";
}

// Writes the seeds into the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::string corpus = (*argv)[*argc - 1];
  int number = 0;
  for (const std::string& seed : kvloft::fuzz::Targets().front().seeds()) {
    std::ofstream(corpus + "/seed-" + std::to_string(number++), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size_bytes) {
  kvloft::fuzz::Targets().front().run({reinterpret_cast<const char*>(data), size_bytes});
  return 0;
}
