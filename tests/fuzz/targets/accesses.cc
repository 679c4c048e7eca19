// The stored access log, which a start replays.

#include <xxhash.h>

#include "server/cache/access_log/log_format.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

constexpr uint64_t kMaxCost = 1 << 16;
constexpr SegmentLimits kNoLimits = {UINT32_MAX, UINT64_MAX};

// An input is records without their checksums, which no fuzzer could guess.
std::string WithChecksums(absl::string_view input) {
  std::string segment;
  for (uint64_t checksum = 0; !input.empty();) {
    const auto size_bytes = Take<uint32_t>(input);
    const absl::string_view body = input.substr(0, size_bytes);
    input.remove_prefix(body.size());
    const std::string record = Packed(size_bytes) + std::string(body);
    checksum = XXH3_64bits_withSeed(record.data(), record.size(), checksum);
    segment += record + Packed(checksum);
  }
  return segment;
}

std::string WithoutChecksums(absl::string_view segment) {
  std::string input;
  while (!segment.empty()) {
    const auto size_bytes = Take<uint32_t>(segment);
    input += Packed(size_bytes) + std::string(segment.substr(0, size_bytes));
    segment.remove_prefix(size_bytes + sizeof(uint64_t));
  }
  return input;
}

// Writes what it reads to a new segment, in the order in which it is read.
std::string Rewritten(absl::string_view segment) {
  LogSegment rewritten;
  uint64_t cost = 0;
  uint64_t number = 0;
  ForEachAccess({segment}, kMaxCost, [&](const LoggedAccess& read) {
    LoggedAccess access = read;
    Require(access.start <= access.end && access.end <= access.held_end &&
                access.held_end <= access.keys.size(),
            "positions lie within the chain");
    Require(!access.space.groups.empty(), "a namespace has a group");
    cost += ReplayCost(access.keys.size(), access.space.groups.size());
    access.number = ++number;
    Require(rewritten.Append(access, kNoLimits), "what is read can be written");
  });
  Require(cost <= kMaxCost, "a replay has its bound");
  return rewritten.bytes();
}

bool Run(absl::string_view input) {
  LogHeader::Parse(input).IgnoreError();
  const std::string file = "KVLOFTAL" + Packed(uint32_t{1}) + std::string(input);
  const auto header =
      LogHeader::Parse(file + Packed(uint64_t{XXH3_64bits(file.data(), file.size())}));
  if (header.ok()) {
    Require(Required(LogHeader::Parse(header->Serialize()), "a header can be read").allowances ==
                header->allowances,
            "a header reads the same");
  }
  Rewritten(input);
  const std::string segment = Rewritten(WithChecksums(input));
  Require(Rewritten(segment) == segment, "what is written reads the same");
  return header.ok() || !segment.empty();
}

std::vector<std::string> Seeds() {
  LoggedAccess access{.end = 1,
                      .held_end = 2,
                      .space = {.chunk_tokens = 16, .groups = {{4096, 0}, {8192, 2}}},
                      .keys = {Key::Digest("a"), Key::Digest("b")}};
  LogSegment segment;
  segment.Append(access, kNoLimits);
  access.kind = LoggedAccess::Kind::kStore;
  access.number = 1;
  access.keys.back() = Key::Digest("c");
  access.Mark(1);
  segment.Append(access, kNoLimits);
  return {WithoutChecksums(segment.bytes()),
          Packed(uint32_t{4096}, uint64_t{1}, uint64_t{7}, int64_t{-1})};
}

const bool registered = Register({"accesses", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
