#include <array>
#include <cstdio>
#include <sstream>

#include "absl/container/flat_hash_map.h"
#include "bench/comparison.h"
#include "bench/content.h"
#include "bench/generate.h"
#include "tests/support/testing.h"
#include "workload/trace.h"

namespace kvloft::bench {
namespace {

using testing::ElementsAre;

constexpr char kFirst[] = R"({"timestamp": 0, "input_length": 1300, "hash_ids": [7, 8, 9]})";
constexpr char kSecond[] = R"({"timestamp": 5, "input_length": 512, "hash_ids": [7]})";

absl::StatusOr<std::vector<TraceRequest>> Parse(std::string text) {
  std::FILE* const file = fmemopen(text.data(), text.size(), "r");
  absl::StatusOr<std::vector<TraceRequest>> trace = ParseTrace(file, "t.jsonl");
  std::fclose(file);
  return trace;
}

std::string Utf16(const std::string& text, bool big_endian) {
  std::string wide = big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char c : text) wide += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return wide;
}

TEST(TraceTest, ReadsATraceHoweverItWasSaved) {
  const std::string first = kFirst;
  const std::string plain = first + "\n" + kSecond + "\n";
  for (const std::string& text : {
           plain,
           "\xEF\xBB\xBF" + plain,
           first + "\n\xEF\xBB\xBF" + kSecond,
           first + "\r\n" + kSecond + "\r\n",
           first + "\r" + kSecond,
           "\xEF\xBB\xBF\r\n \t\n  " + first + " \n\n" + kSecond + "\n\n",
           Utf16(plain, false),
           Utf16(plain, true),
           Utf16(first + "\r\n" + kSecond, false),
           first + "\n" + R"({"x": {"hash_ids": [3]}, "hash_ids": [ 7 ], "input_length": 512})",
           first + "\n" + R"({"hash_ids": [7], "x": {"hash_ids": null}, "input_length": 512})",
           first + "\n{\"user\": \"Ren\xE9\", \"input_length\": 512.0, \"hash_ids\": [\"7\"]}",
       }) {
    SCOPED_TRACE(absl::CEscape(text));
    EXPECT_THAT(Must(Parse(text)), ElementsAre(TraceRequest{1300, {7, 8}}, TraceRequest{512, {7}}));
  }
}

TEST(TraceTest, ABadLineIsNamedWithItsCause) {
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"input_length": 512, "hash_ids": [1)", "not JSON (column 37"},
           {R"({"input_length": 1e999, "hash_ids": []})", "not JSON"},
           {"[1, 2]", "the line is an array"},
           {"\x1F\x8B\x08", "it is gzipped"},
           {R"({"input_length": 512})", "hash_ids is missing"},
           {R"({"input_length": 512, "x": {"hash_ids": [1]}})", "hash_ids is missing"},
           {R"({"input_length": 1024, "hash_ids": [1 2]})", "not JSON"},
           {R"({"input_length": 512, "hash_ids": [1,]})", "not JSON"},
           {R"({"hash_ids": [1]})", "input_length is missing"},
           {R"({"input_length": -5, "hash_ids": []})", "input_length is -5"},
           {R"({"input_length": 512.5, "hash_ids": [1]})", "input_length is 512.5"},
           {R"({"input_length": null, "hash_ids": [1]})", "input_length is null"},
           {R"({"input_length": 512, "hash_ids": 1})", "hash_ids is 1"},
           {R"({"input_length": 512, "hash_ids": ["a"]})", "hash_ids has \"a\""},
           {R"({"input_length": 1, "hash_ids": [18446744073709551616]})", "hash_ids has 1.8"},
           {R"({"input_length": 2048, "hash_ids": [1, 2]})", "hash_ids has 2 ids"},
           {R"({"input_length": 64, "hash_ids": [1, 2, 3, 4]})", "hash_ids has 4 ids"},
       }) {
    EXPECT_TRUE(Fails(Parse(std::string(kFirst) + "\r\n\r\n" + line),
                      absl::StatusCode::kInvalidArgument, "t.jsonl:3: " + cause));
  }
}

TEST(TraceTest, ZeroedBytesAreABadLineAndNotTheEndOfTheFile) {
  const std::string text = std::string(kFirst) + "\n" + std::string(8, '\0') + "\n" + kSecond;
  for (const std::string& saved : {text, Utf16(text, false)}) {
    EXPECT_TRUE(Fails(Parse(saved), absl::StatusCode::kInvalidArgument, "t.jsonl:2: not JSON"));
  }
}

TEST(TraceTest, AnEmptyMissingOrUnreadableFileIsAnError) {
  const TempFolder folder;
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(Parse("\n \n"), kInvalid, "t.jsonl has no requests"));
  EXPECT_TRUE(Fails(ReadTrace(folder / "none"), kInvalid, "none: No such file"));
  EXPECT_TRUE(Fails(ReadTrace(folder.path()), kInvalid, "Is a directory"));
}

TEST(TraceTest, AKeyStandsForAll64BitsOfEveryIdSoFar) {
  const TraceRequest wide =
      Must(Parse(R"({"input_length": 1024, "hash_ids": [18446744073709551615, -2]})"))[0];
  EXPECT_THAT(wide.chunk_ids, ElementsAre(~uint64_t{0}, ~uint64_t{1}));
  EXPECT_TRUE(KeysOf({0, {1, 2}})[0] == KeysOf({0, {1, 3}})[0]);
  EXPECT_FALSE(KeysOf({0, {1, 2}})[1] == KeysOf({0, {(uint64_t{1} << 32) + 1, 2}})[1]);
}

std::string Generated(const Workload& workload) {
  std::ostringstream output;
  GenerateTrace(workload, output);
  return output.str();
}

TEST(GenerateTest, TheSeedDecidesTheTrace) {
  EXPECT_TRUE(Generated({.seed = 3}) == Generated({.seed = 3}));
  EXPECT_FALSE(Generated({.seed = 3}) == Generated({.seed = 4}));
}

TEST(GenerateTest, EachTurnExtendsTheOneBefore) {
  const std::vector<TraceRequest> turns = Must(Parse(Generated({.conversations = 1, .turns = 20})));
  ASSERT_EQ(turns.size(), 20);
  for (size_t i = 1; i < turns.size(); ++i) {
    EXPECT_GT(turns[i].input_tokens, turns[i - 1].input_tokens);
    EXPECT_EQ(absl::MakeSpan(turns[i].chunk_ids).first(turns[i - 1].chunk_ids.size()),
              turns[i - 1].chunk_ids);
  }
}

TEST(GenerateTest, AnIdAlwaysFollowsTheSameParent) {
  absl::flat_hash_map<uint64_t, uint64_t> parents;
  for (const TraceRequest& request : Must(Parse(Generated({})))) {
    uint64_t parent = 0;
    for (const uint64_t id : request.chunk_ids) {
      ASSERT_EQ(parents.emplace(id, parent).first->second, parent);
      parent = id;
    }
  }
  EXPECT_GT(parents.size(), 32 * 8);
}

TEST(ContentTest, NoticesAChangeToAnyByteAShiftAndAnotherKey) {
  const Key key = Key::Digest("a");
  std::vector<std::byte> chunk(4096 + 5);
  FillContent(key, absl::MakeSpan(chunk));
  ASSERT_TRUE(HasContent(key, chunk));
  for (std::byte& byte : chunk) {
    byte ^= std::byte{0x10};
    ASSERT_FALSE(HasContent(key, chunk)) << &byte - chunk.data();
    byte ^= std::byte{0x10};
  }
  EXPECT_FALSE(HasContent(key, ConstBytes(chunk).subspan(8)));
  EXPECT_TRUE(HasContent(key, ConstBytes(chunk).subspan(8), 8));
  EXPECT_FALSE(HasContent(Key::Digest("b"), chunk));
}

TEST(ComparisonTest, RatiosAreOfPairsAndNotOfMedians) {
  const Spread ratio = SpreadOfRatios({1, 10, 3, 8}, {1, 2, 1, 4});
  EXPECT_THAT(
      (std::array{ratio.min, ratio.lower_quartile, ratio.median, ratio.upper_quartile, ratio.max}),
      ElementsAre(1, 1.75, 2.5, 3.5, 5));
}

TEST(ComparisonTest, InterleavesTheTrialsAndLeavesOutTheFirstRound) {
  std::string order;
  const auto trial = [&](char name) {
    return [&, name] {
      order += name;
      return absl::Seconds(order.size());
    };
  };
  const Comparison result = Must(Compare({"load", "memcpy", trial('k'), trial('b')}, 2520, 2));
  EXPECT_EQ(order, "kbbbbkkbb");
  EXPECT_THAT(result.ours, ElementsAre(2520 / 6, 2520 / 7));
  EXPECT_THAT(result.baseline, ElementsAre(2520 / 5, 2520 / 8));
  EXPECT_THAT(result.control, ElementsAre(2520 / 4, 2520 / 9));
}

}  // namespace
}  // namespace kvloft::bench
