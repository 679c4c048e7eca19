// Keeps the fuzz targets working between runs of ./dev fuzz.

#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

std::string Mutated(std::string input, std::mt19937& random) {
  for (uint32_t edits = 1 + random() % 3; edits > 0 && !input.empty(); --edits) {
    const size_t at = random() % input.size();
    if (random() % 4 == 0) {
      input.erase(at, 1 + random() % 16);
    } else {
      input[at] = static_cast<char>(random());
    }
  }
  return input;
}

TEST(FuzzTargets, AcceptTheirSeedsAndHoldUpUnderMutationsOfThem) {
  ASSERT_FALSE(Targets().empty());
  for (const Target& target : Targets()) {
    SCOPED_TRACE(target.name);
    const std::vector<std::string> seeds = target.seeds();
    ASSERT_FALSE(seeds.empty());
    for (const std::string& seed : seeds) EXPECT_TRUE(target.run(seed)) << seed;
    std::mt19937 random(1);
    int refused = 0;
    for (size_t i = 0; i < 500; ++i) {
      refused += !target.run(Mutated(seeds[i % seeds.size()], random));
    }
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace kvloft::fuzz
