#include "common/mutex.h"

#include <gtest/gtest.h>

namespace kvloft {
namespace {

void LockBoth(LockRank outer_rank, LockRank inner_rank) {
  Mutex outer(outer_rank);
  Mutex inner(inner_rank);
  MutexLock first(outer);
  MutexLock second(inner);
}

TEST(MutexDeathTest, ALockOutOfOrderEndsTheProcessAndNamesBothLines) {
#ifndef KVLOFT_CHECK_LOCKS
  GTEST_SKIP() << "only debug and sanitizer builds check the order of locks";
#endif
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  LockBoth(LockRank::kStore, LockRank::kTierIndex);
  const char* const both_lines = "mutex_test.cc:[0-9]+ takes a lock while that of .*mutex_test.cc";
  EXPECT_DEATH(LockBoth(LockRank::kTierIndex, LockRank::kStore), both_lines);
  EXPECT_DEATH(LockBoth(LockRank::kLeaf, LockRank::kLeaf), both_lines);
}

}  // namespace
}  // namespace kvloft
