// The one source of chance in a simulation. The same seed rolls the same numbers everywhere.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace kvloft::simulation {

// The output function of SplitMix64.
constexpr uint64_t Mix(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

class Dice {
 public:
  void Seed(uint64_t seed) { state_ = Mix(seed); }

  uint64_t Roll() { return Mix(state_ += 0x9e3779b97f4a7c15); }
  uint64_t Below(uint64_t end) { return Roll() % end; }
  uint64_t Between(uint64_t least, uint64_t most) { return least + Below(most - least + 1); }
  // Never for 0.
  bool OneIn(uint64_t odds) { return odds != 0 && Below(odds) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

 private:
  uint64_t state_ = 0;
};

inline Dice dice;

}  // namespace kvloft::simulation
