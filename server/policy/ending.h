// How the answer to a request ended, which only the engine knows.
#pragma once

#include <cstdint>

namespace kvloft {

enum class Ending : uint8_t { kUnknown, kStop, kToolCall, kLength, kAbort };

}  // namespace kvloft
