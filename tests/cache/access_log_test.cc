// The access log's stored form, its bounds, and its file.

#include "server/cache/access_log/access_log.h"

#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/arena/format/access_log_name.h"
#include "server/cache/access_log/log_file.h"
#include "tests/cache/node.h"

namespace kvloft {
namespace {

constexpr uint64_t kSmallLogBytes = 256 * kKiB;

std::vector<LoggedAccess> AccessesIn(const std::string& file) {
  std::vector<LoggedAccess> accesses;
  ForEachAccess(Must(LogHeader::Parse(file)).SlotsIn(file), UINT64_MAX,
                [&](const LoggedAccess& access) { accesses.push_back(access); });
  return accesses;
}

std::string GoldenLog() {
  return LogFile::Read(KVLOFT_SOURCE_DIR "/tests/cache/golden/accesses_v1", kMiB);
}

// Each key of the golden file repeats one letter.
std::vector<std::string> Summaries(const std::vector<LoggedAccess>& accesses) {
  std::vector<std::string> lines;
  for (const LoggedAccess& access : accesses) {
    std::string& line = lines.emplace_back(absl::StrCat(
        static_cast<int>(access.kind), " ", access.space.id.view().substr(0, 1), " ", access.start,
        "-", access.end, "-", access.held_end, " ", access.session, " ", int{access.ending}, " "));
    for (const Key& key : access.keys) line += key.bytes[0];
  }
  return lines;
}

class AccessLogTest : public testing::Test {
 protected:
  AccessLogTest() { std::ofstream(folder_ / kAccessLogName).flush(); }

  void Store(const std::string& tenant, const std::vector<Key>& keys,
             const std::string& name = "model") {
    NamespaceSpec spec = PlainModel(name);
    spec.tenant = tenant;
    log_.AddStore(Chain(std::make_shared<Namespace>(spec), keys), 0, keys.size(),
                  [](size_t) { return true; });
  }

  std::string Written() {
    EXPECT_OK(file_.Update(log_));
    return LogFile::Read(folder_.path(), kGiB);
  }

  TempFolder folder_;
  AccessLog log_{kSmallLogBytes, 2};
  LogFile file_{folder_.path(), kMiB};
};

TEST(AccessLogFormat, ReadsAndWritesTheGoldenFile) {
  const std::string golden = GoldenLog();
  const LogHeader header = Must(LogHeader::Parse(golden));
  EXPECT_EQ(header.allowances, (Allowances{{5, -1000}}));
  const std::vector<LoggedAccess> accesses = AccessesIn(golden);
  ASSERT_THAT(Summaries(accesses),
              testing::ElementsAre("1 P 0-0-0 77 0 abc", "2 W 1-2-2 0 0 xy", "2 P 0-3-3 0 0 abc",
                                   "3 P 0-0-0 0 2 abc", "1 P 1-1-2 77 0 abde"));
  EXPECT_EQ(accesses[0].engine_bytes, 65536U);
  EXPECT_FALSE(accesses[1].Has(2));
  EXPECT_TRUE(accesses[1].Has(3));

  std::vector<LogSegment> segments(2);
  for (const LoggedAccess& access : accesses) {
    ASSERT_TRUE(segments[access.space.origin.tenant == 7 ? 0 : 1].Append(access, {4096, 4096}));
  }
  std::string written = header.Serialize();
  for (const LogSegment& segment : segments) {
    written.resize(PagesFor(written.size()) * kPageBytes);
    written += segment.bytes();
  }
  EXPECT_TRUE(written == golden);
}

TEST(AccessLogFormat, DamageLosesTheRestOfOneSegmentAndInventsNothing) {
  const std::string golden = GoldenLog();
  const std::vector<std::string> all = Summaries(AccessesIn(golden));
  const size_t end = golden.find_last_not_of('\0', 2 * kPageBytes - 1);
  for (size_t at = kPageBytes; at <= end; ++at) {
    std::string flipped = golden;
    flipped[at] ^= 1;
    const std::vector<std::string> left = Summaries(AccessesIn(flipped));
    ASSERT_LT(left.size(), all.size()) << at;
    ASSERT_THAT(left, testing::IsSubsetOf(all)) << at;
    ASSERT_THAT(left, testing::Contains(all[1])) << at;
    ASSERT_EQ(AccessesIn(golden.substr(0, at)).size(), left.size() - 1) << at;
  }
}

TEST(AccessLogFormat, AReplayTakesTheLatestAccessesThatFitItsBound) {
  const std::string golden = GoldenLog();
  std::vector<uint64_t> numbers;
  ForEachAccess(Must(LogHeader::Parse(golden)).SlotsIn(golden), 2 * ReplayCost(4, 1),
                [&](const LoggedAccess& access) { numbers.push_back(access.number); });
  EXPECT_THAT(numbers, testing::ElementsAre(4, 5));
}

TEST_F(AccessLogTest, AFloodKeepsItsLatestAccessesAndAllOfAnotherTenants) {
  for (int prompt = 0; prompt < 10; ++prompt) Store("quiet", Prompt(prompt, 20));
  std::vector<Key> keys = Prompt(100, 200);
  for (int prompt = 0; prompt < 250; ++prompt) {
    keys[0] = Key::Digest(absl::StrCat(prompt));
    Store("flood", keys);
    if (prompt % 25 == 0) Written();
  }
  const std::string file = Written();
  EXPECT_LE(file.size(), LogHeader::kMaxBytes + kSmallLogBytes);
  const std::vector<LoggedAccess> accesses = AccessesIn(file);
  ASSERT_GT(accesses.size(), 50U);
  for (size_t i = 0; i < accesses.size(); ++i) {
    EXPECT_EQ(accesses[i].number, i < 10 ? i + 1 : 261 - accesses.size() + i);
  }
  EXPECT_TRUE(accesses.back().keys == keys);
}

TEST_F(AccessLogTest, AFileThatMayNotHoldAllHasTheLatestSegments) {
  file_ = LogFile(folder_.path(), 80 * kKiB);
  std::vector<Key> keys = Prompt(100, 200);
  for (int prompt = 0; prompt < 60; ++prompt) {
    keys[0] = Key::Digest(absl::StrCat(prompt));
    Store("", keys);
    if (prompt % 5 == 0) Written();
  }
  const std::vector<LoggedAccess> accesses = AccessesIn(Written());
  ASSERT_THAT(accesses.size(), testing::AllOf(testing::Gt(10U), testing::Lt(25U)));
  EXPECT_EQ(accesses.front().number, 61 - accesses.size());
}

TEST_F(AccessLogTest, HoldsNoMoreThanAStartMayReplay) {
  const Chain chain(std::make_shared<Namespace>(NamespaceSpec{
                        .chunk_tokens = 1, .groups = std::vector<GroupSpec>(64, {kChunkBytes})}),
                    Prompt(1, 1000));
  for (int use = 0; use < 100; ++use) log_.AddLookup(chain, 0, Hit());
  const uint64_t cost = AccessesIn(Written()).size() * ReplayCost(1000, 64);
  EXPECT_LE(cost, AccessLog::kMaxReplayCost);
  EXPECT_GT(cost, AccessLog::kMaxReplayCost / 2);
}

TEST_F(AccessLogTest, KeepsTheHeadOfAChainThatIsTooLong) {
  const std::vector<Key> keys = Prompt(1, 3000);
  Store("", keys);
  const std::vector<LoggedAccess> accesses = AccessesIn(Written());
  ASSERT_EQ(accesses.size(), 1U);
  ASSERT_THAT(accesses[0].end, testing::AllOf(testing::Gt(1000U), testing::Lt(3000U)));
  EXPECT_TRUE(accesses[0].keys == std::vector(keys.begin(), keys.begin() + accesses[0].end));
}

TEST_F(AccessLogTest, ForgettingANamespaceKeepsTheKeysThatAnotherShares) {
  Store("", Prompt(1, 80), "secret");
  Store("", Prompt(1, 4));
  ASSERT_NE(Written().find(std::string(Prompt(1, 80)[79].view())), std::string::npos);
  log_.Forget([](const Origin& origin) { return origin.name == TagOf("secret"); });
  Store("", Prompt(1, 5));
  const std::string file = Written();
  EXPECT_EQ(file.find(std::string(Prompt(1, 80)[79].view())), std::string::npos);
  const std::vector<LoggedAccess> accesses = AccessesIn(file);
  ASSERT_EQ(accesses.size(), 2U);
  EXPECT_TRUE(accesses[0].keys == Prompt(1, 4));
  EXPECT_TRUE(accesses[1].keys == Prompt(1, 5));
}

TEST_F(AccessLogTest, LeavesAFileAloneThatHasTakenThePlaceOfItsOwn) {
  Written();
  file_.Close();
  std::ofstream(folder_ / "other") << "another daemon's";
  std::filesystem::rename(folder_ / "other", folder_ / kAccessLogName);
  Store("", Prompt(1, 4));
  EXPECT_TRUE(Fails(file_.Update(log_), absl::StatusCode::kNotFound, "replaced"));
  EXPECT_EQ(LogFile::Read(folder_.path(), kMiB), "another daemon's");
}

}  // namespace
}  // namespace kvloft
