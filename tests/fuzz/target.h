// A fuzz target: a parser, what must hold of its answers, and a few inputs to start from. libFuzzer
// runs one (libfuzzer/main.cc), and the tests replay them all (fuzz_test.cc).
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft::fuzz {

struct Target {
  std::string name;
  // Whether the parser accepted the input. A finding aborts.
  bool (*run)(absl::string_view input) = nullptr;
  // All of them are accepted.
  std::vector<std::string> (*seeds)() = nullptr;
};

// Those that are linked in.
inline std::vector<Target>& Targets() {
  static std::vector<Target> targets;
  return targets;
}

inline bool Register(Target target) {
  Targets().push_back(std::move(target));
  return true;
}

inline void Require(bool holds, const char* invariant, absl::string_view detail = "") {
  if (holds) return;
  std::fprintf(stderr, "This does not hold: %s\n%.*s\n", invariant, static_cast<int>(detail.size()),
               detail.data());
  std::abort();
}

inline void RequireOk(const absl::Status& status, const char* invariant) {
  Require(status.ok(), invariant, status.message());
}

template <typename T>
T Required(absl::StatusOr<T> result, const char* invariant) {
  RequireOk(result.status(), invariant);
  return *std::move(result);
}

// The next bytes of the input, and zeros past its end.
template <typename T>
T Take(absl::string_view& input) {
  T value{};
  const size_t size_bytes = std::min(sizeof value, input.size());
  std::copy_n(input.data(), size_bytes, reinterpret_cast<char*>(&value));
  input.remove_prefix(size_bytes);
  return value;
}

template <typename... T>
std::string Packed(const T&... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof values) + ...);
}

// A folder in memory that is removed when the process ends.
const std::string& ScratchFolder();

}  // namespace kvloft::fuzz
