// Random numbers that must not repeat, across processes and machines. Any thread may draw them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "common/id.h"

namespace kvloft {

inline uint64_t RandomBits() { return std::bit_cast<std::array<uint64_t, 2>>(RandomIdBytes())[0]; }

}  // namespace kvloft
