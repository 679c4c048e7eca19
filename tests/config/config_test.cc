#include "server/config/config.h"

#include <fstream>

#include "absl/strings/str_replace.h"
#include "common/size.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

using testing::ElementsAre;
using testing::Field;

constexpr char kFull[] = R"(listen:
  - unix:///srv/kv.sock
  - 127.0.0.1:7464
metrics: 127.0.0.1:9000
memory: 64GiB
memory-path: /srv/pool
policy: lru
threads: 3
log-format: json
tiers:
  - type: disk
    name: fast
    path:
      - /srv/a
      - /srv/b
    io: threads
    size: 1500GB
    admit: all
    write-budget: 2TB
    read-only: false
    timeout: 750ms
)";

absl::StatusOr<Config> FromYaml(const std::string& text, const Settings& flags = {}) {
  KVLOFT_ASSIGN_OR_RETURN(const Settings file, ParseYamlSettings(text, "k.yaml"));
  return MakeConfig(file, flags);
}

absl::StatusOr<Config> FromTierFlags(const std::vector<std::string>& texts) {
  std::vector<ItemSettings> tiers;
  for (const std::string& text : texts) {
    KVLOFT_ASSIGN_OR_RETURN(tiers.emplace_back(), ParseItemText(ListKeys()[0], text, ""));
  }
  return MakeConfig({}, {.lists = {{"tiers", tiers}}});
}

testing::AssertionResult Refused(const absl::StatusOr<Config>& result, const std::string& text) {
  return Fails(result, absl::StatusCode::kInvalidArgument, text);
}

template <typename Matcher>
auto HasPaths(Matcher paths) {
  return testing::ResultOf([](const TierConfig& tier) { return tier.Texts("path"); }, paths);
}

std::string Utf16(absl::string_view ascii, bool big_endian) {
  std::string text = big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char c : ascii) text += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return text;
}

class ConfigTest : public testing::Test {
 protected:
  void SetUp() override { unsetenv("KVLOFT_ADDRESS"); }
};

TEST_F(ConfigTest, ReadsEveryKey) {
  const Config config = Must(FromYaml(kFull));
  EXPECT_THAT(config.listen, ElementsAre(Field(&Address::socket_path, "/srv/kv.sock"),
                                         Field(&Address::target, "127.0.0.1:7464")));
  EXPECT_EQ(config.metrics, "127.0.0.1:9000");
  EXPECT_TRUE(config.metrics_chosen);
  EXPECT_EQ(config.memory_bytes, 64 * kGiB);
  EXPECT_EQ(config.memory_path, "/srv/pool");
  EXPECT_EQ(config.policy, Policy::kLru);
  EXPECT_EQ(config.threads, 3);
  ASSERT_EQ(config.tiers.size(), 1);
  EXPECT_EQ(config.tiers[0].policy, Policy::kLru);
  EXPECT_EQ(config.tiers[0].name, "fast");
  EXPECT_THAT(config.tiers[0].Texts("path"), ElementsAre("/srv/a", "/srv/b"));
  EXPECT_EQ(config.tiers[0].size_bytes, 1'500'000'000'000);
  EXPECT_EQ(config.tiers[0].Text("io"), "threads");
  EXPECT_TRUE(config.tiers[0].admit_all);
  EXPECT_EQ(config.tiers[0].write_budget_bytes, 2'000'000'000'000);
  EXPECT_EQ(config.tiers[0].timeout, absl::Milliseconds(750));
}

TEST_F(ConfigTest, AnEmptyFileGivesDefaultsThatStayOnThisMachine) {
  for (const char* text : {"", "\n\n", "# nothing\n", "---\n", "\xEF\xBB\xBF", "{}", "tiers:\n"}) {
    const Config config = Must(FromYaml(text));
    EXPECT_THAT(config.listen, ElementsAre(Field(&Address::target, DefaultSocketAddress())));
    EXPECT_EQ(config.metrics, "127.0.0.1:9464");
    EXPECT_FALSE(config.metrics_chosen);
    EXPECT_EQ(config.memory_bytes, std::nullopt);
    EXPECT_EQ(config.memory_path,
              geteuid() == 0 ? "/dev/shm/kvloft" : absl::StrCat("/dev/shm/kvloft-", geteuid()));
    EXPECT_EQ(config.threads, std::min(UsableCores(), 16));
    EXPECT_TRUE(config.tiers.empty());
  }
}

TEST_F(ConfigTest, ListensWhereClientsLookUnlessThatIsTcp) {
  setenv("KVLOFT_ADDRESS", "unix:///srv/mine.sock", 1);
  EXPECT_EQ(Must(FromYaml("")).listen[0].target, "unix:///srv/mine.sock");
  setenv("KVLOFT_ADDRESS", "127.0.0.1:7464", 1);
  EXPECT_EQ(Must(FromYaml("")).listen[0].target, DefaultSocketAddress());
  setenv("KVLOFT_ADDRESS", "unix://", 1);
  EXPECT_TRUE(Refused(FromYaml(""), "KVLOFT_ADDRESS: "));
  EXPECT_OK(FromYaml("listen: unix:///srv/kv.sock"));
}

TEST_F(ConfigTest, ReadsAFileHoweverItWasSaved) {
  const std::string full = kFull;
  const auto with = [&](absl::string_view from, absl::string_view to) {
    return absl::StrReplaceAll(full, {{from, to}});
  };
  for (const std::string& text : {
           full,
           "\xEF\xBB\xBF" + full,
           Utf16(with("\n", "\r\n"), false),
           Utf16(full, true),
           with("\n", "\r\n"),
           with("\n", "\r"),
           with("\n", " \t\n\n"),
           with("\n", "  # a note\n"),
           "---\n" + full + "---\n",
           "---\n# header\n---\n" + full + "...\n",
           full.substr(0, full.size() - 1),
           with("threads: 3\n", "") + "threads: '3'\n",
           with("memory-path", "Memory_Path"),
           with("tiers", "tier"),
           with("    path:", "    paths:"),
           with("64GiB", "64 Gi"),
           with("1500GB", "1.5tb"),
           with("1500GB", "1500000000000"),
           with("lru", "LRU"),
           with("read-only: false", "read_only: no"),
           with("750ms", "0.75"),
           with("/srv/pool", "\"/srv/pool/\""),
       }) {
    const absl::StatusOr<Config> config = FromYaml(text);
    EXPECT_EQ(config.ok() ? FormatConfig(*config) : config.status().ToString(), kFull) << text;
  }
}

TEST_F(ConfigTest, OneItemStandsForAList) {
  for (const char* tiers : {"[{type: disk, path: /a}]", "{path: /a, type: disk}",
                            "type=disk,path=/a", "['type=disk, path=/a']"}) {
    const Config config = Must(FromYaml(absl::StrCat("listen: '[::1]:1'\ntiers: ", tiers)));
    EXPECT_THAT(config.listen, ElementsAre(Field(&Address::target, "[::1]:1")));
    EXPECT_THAT(config.tiers, ElementsAre(HasPaths(ElementsAre("/a"))));
  }
}

TEST_F(ConfigTest, MetricsCanBeTurnedOff) {
  for (const char* text : {"metrics: off", "metrics: 'OFF'", "metrics: false", "metrics: no"}) {
    EXPECT_EQ(Must(FromYaml(text)).metrics, std::nullopt) << text;
  }
}

TEST_F(ConfigTest, FlagsWinAndTheirListsReplaceTheFiles) {
  const Settings flags = {
      .settings = {{"memory", {"1GiB"}}, {"listen", {"127.0.0.1:1"}}},
      .lists = {{"tiers", {Must(ParseItemText(ListKeys()[0], "type=disk,path=/c,path=/d", ""))}}}};
  const Config config = Must(FromYaml(kFull, flags));
  EXPECT_EQ(config.memory_bytes, kGiB);
  EXPECT_EQ(config.threads, 3);
  EXPECT_THAT(config.listen, ElementsAre(Field(&Address::target, "127.0.0.1:1")));
  EXPECT_THAT(config.tiers, ElementsAre(HasPaths(ElementsAre("/c", "/d"))));
}

TEST_F(ConfigTest, DefaultTierNamesAvoidTheChosenOnes) {
  const auto name = [](const char* text) { return Field(&TierConfig::name, text); };
  EXPECT_THAT(Must(FromTierFlags({"type=disk,path=/a", "type=disk,path=/b"})).tiers,
              ElementsAre(name("disk"), name("disk2")));
  EXPECT_THAT(Must(FromTierFlags({"type=disk,path=/a", "type=disk,path=/b,name=disk"})).tiers,
              ElementsAre(name("disk2"), name("disk")));
}

TEST_F(ConfigTest, ATildeIsTheHomeFolder) {
  setenv("HOME", "/home/kv", 1);
  EXPECT_EQ(Must(FromTierFlags({"type=disk,path=~/cache"})).tiers[0].Text("path"),
            "/home/kv/cache");
}

TEST_F(ConfigTest, AMistakeInAFileNamesTheLineTheKeyAndTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\nmemroy: 1GiB", "k.yaml line 2: unknown key 'memroy'; did you mean 'memory'?"},
      {"memoryPath: /a", "did you mean 'memory-path'?"},
      {"teirs: []", "did you mean 'tiers'?"},
      {"teirs:\n- type: disk", "line 1: unknown key 'teirs'; did you mean 'tiers'?"},
      {"colour: red", "use one of: listen, metrics, memory, memory-path, policy, threads"},
      {"size: 1GiB", "it is a setting of a tier"},
      {"memory: 1G\nmemory: 2G", "line 2: memory is given twice, first in k.yaml line 1"},
      {"memory-path: /a\nmemory_path: /b", "line 2: memory-path is given twice"},
      {"tiers: []\ntier: []", "line 2: tiers is given twice"},
      {"memory-path: /donn\xE9s", "line 1: memory-path: the value is not UTF-8 text"},
      {"memory-path: /a\xEF\xBF\xBF", "line 1: memory-path: the value is not UTF-8 text"},
      {"memory:", "line 1: memory: the value is missing; write SIZE"},
      {"memory: [1G, 2G]", "memory: 2 values are given; keep one"},
      {"memory:\n  size: 1G", "line 1: memory: it takes SIZE, and has keys or lists under it"},
      {"memory: lots", "memory: 'lots' is not a size; write it like 64GiB"},
      {"memory: 64", "memory: '64' is 64 bytes"},
      {"memory: 0", "memory: '0' is 0 bytes"},
      {"memory: -1G", "memory: '-1G' is not a size"},
      {"memory: 1,5G", "memory: '1,5G' is not a size"},
      {"memory-path: $HOME/kv", "memory-path: '$HOME/kv' starts with '$'"},
      {"memory-path: s3://bucket", "is not a folder"},
      {"threads: 0", "threads: '0' is not a number of threads"},
      {"threads: 1.5", "threads: '1.5' is not a number of threads"},
      {"policy: fifo", "policy: 'fifo' is not available; this version has: adaptive, lru, arc"},
      {"metrics: 9464", "metrics: '9464' is not HOST:PORT"},
      {"metrics: a:70000", "metrics: 'a:70000' is not HOST:PORT"},
      {"listen: []", "listen: the value is missing"},
      {"listen: /run/kv.sock", "write unix://PATH or HOST:PORT"},
      {"listen: a:1,b:2", "give each address on its own"},
      {"listen: [unix:///a, unix:/a]", "listen: 'unix:/a' is given twice"},
      {"tiers:\n- {type: disk, path: /a}\n- type: disk\n  path: /b\n  szie: 1G",
       "k.yaml line 5: tier 2 (disk): unknown key 'szie'; did you mean 'size'?"},
      {"tiers:\n- type: disk\n  path: /a\n  path: /b", "path is given twice, first in k.yaml line"},
      {"tiers:\n- type: disk\n  threads: 2", "it is a setting of the daemon"},
      {"tiers:\n- {url: x, type: tape}",
       "tier 1: type: 'tape' is not available; this version has: disk"},
      {"tiers:\n- {type:disk}", "put a space after the colon"},
      {"tiers:\n- path: /a", "line 2: tier 1: type is missing"},
      {"tiers:\n- type: disk", "line 2: tier 1 (disk): path is missing"},
      {"tiers:\n- [a]", "line 2: tier 1: expected keys"},
      {"tiers: disk", "line 1: tier 1: 'disk' in 'disk' is not KEY=VALUE"},
      {"memory=1GiB", "line 1: expected 'KEY: VALUE' lines"},
      {"memory: 1G\nlisten: [a", "line 2: this is not YAML"},
      {"memory: 1G\n---\nthreads: 2", "line 3: a second YAML document"},
      {",", "this is not one YAML document"},
      {"tiers: &a [*a]", "nests without end"},
      {std::string(100'000, '['), "limit of 16 levels"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_TRUE(Refused(FromYaml(text), message)) << text.substr(0, 100);
  }
}

TEST_F(ConfigTest, AMistakeInATierFlagNamesTheTierAndTheKey) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"type=disk,path=/b,size=1,5TB", "'5TB' in 'type=disk,path=/b,size=1,5TB' is not KEY=VALUE"},
      {"type=disk,path=/b,size=1G,size=2G", "tier 2 (disk): size is given twice; remove one"},
      {"type=disk,path=", "tier 2 (disk): path: the value is missing"},
      {"type=disk,path=/b,io=aio", "io: 'aio' is not available; this version has: auto, uring"},
      {"type=disk,path=/b,name=one", "tier 2 (disk): name: an earlier tier is also called 'one'"},
      {"type=disk,path=/b,name=memory", "'memory' is the pool's name"},
      {"type=disk,path=/b,name=a b", "'a b' cannot label metrics"},
      {"type=disk,path=/a/", "tier 2 (disk): path: /a is already the folder of tier 1 (disk)"},
      {"type=disk,path=/b,path=/c/../b", "is already the folder of tier 2 (disk)"},
      {"type=disk,path=/b,read_only=maybe", "read-only: 'maybe' is neither true nor false"},
      {"type=disk,path=/b,timeout=0", "tier 2 (disk): timeout: '0' is no time"},
      {"type=disk,path=/b,timeout=inf", "timeout: 'inf' is too long"},
      {"type=disk,path=/b,timeout=nan", "timeout: 'nan' is no time"},
      {"tpye=disk,path=/b", "tier 2: unknown key 'tpye'; did you mean 'type'?"},
      {"", "tier 2: type is missing"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_TRUE(Refused(FromTierFlags({"type=disk,path=/a,name=one", text}), message)) << text;
  }
}

TEST_F(ConfigTest, TheNumberOfTiersIsBounded) {
  std::vector<std::string> tiers(17);
  for (size_t i = 0; i < tiers.size(); ++i) tiers[i] = absl::StrCat("type=disk,path=/t", i);
  EXPECT_TRUE(Refused(FromTierFlags(tiers), "more than 16 tiers"));
  tiers.pop_back();
  EXPECT_OK(FromTierFlags(tiers));
}

TEST_F(ConfigTest, SeesThePoolsFolderThroughALink) {
  const TempFolder folder;
  std::filesystem::create_directory_symlink(folder.path(), folder / "link");
  EXPECT_TRUE(Refused(FromYaml(absl::StrCat("memory-path: ", folder / "new",
                                            "\ntiers: type=disk,path=", folder / "link/new")),
                      "is already the folder of the memory pool"));
}

TEST_F(ConfigTest, SaysWhyAFileCannotBeRead) {
  const TempFolder folder;
  std::ofstream(folder / "large") << std::string(2 * kMiB, '#');
  const auto invalid = absl::StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(ReadYamlSettings(folder / "absent"), invalid, "No such file"));
  EXPECT_TRUE(Fails(ReadYamlSettings(folder.path()), invalid, "Is a directory"));
  EXPECT_TRUE(Fails(ReadYamlSettings(folder / "large"), invalid, "larger than 1 MiB"));
}

}  // namespace
}  // namespace kvloft
