#include "common/size.h"
#include "common/status.h"
#include "server/config/retention_schema.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

absl::StatusOr<Config> FromFile(const std::string& text) {
  KVLOFT_ASSIGN_OR_RETURN(const Settings file, ParseYamlSettings(text, "k.yaml"));
  return MakeConfig(file, {});
}

TEST(RetentionConfig, TakesTtlsAndQuotasAndPrintsThemAsItReadsThem) {
  const Config written = Must(FromFile(R"(
ttl: 7d
tiers: [{type: disk, path: /srv/a}]
tenants:
  - {name: alice, user: 1001, quota: [12.5%, "memory:8Gi", "disk: 50 %"], ttl: Off}
  - {name: bob, user: 1002, quota: 1TB}
)"));
  const RetentionConfig config = RetentionOf(Must(FromFile(FormatConfig(written))));
  EXPECT_EQ(config.ttl, absl::Hours(7 * 24));
  ASSERT_EQ(config.tenants.size(), 3U);
  using testing::FieldsAre;
  EXPECT_THAT(config.tenants[0].quotas,
              testing::ElementsAre(FieldsAre("", 12.5, 0U), FieldsAre("memory", 0, 8 * kGiB),
                                   FieldsAre("disk", 50, 0U)));
  EXPECT_EQ(config.tenants[0].ttl, absl::InfiniteDuration());
  EXPECT_EQ(config.tenants[1].ttl, std::nullopt);
  EXPECT_EQ(config.tenants[2].name, "default");
  EXPECT_THAT(RetentionOf(Must(FromFile(""))).tenants, testing::IsEmpty());
}

TEST(RetentionConfig, RefusesValuesWithoutSense) {
  for (const auto& [keys, cause] : std::vector<std::pair<std::string, std::string>>{
           {"quota: 0%", "like 25%"},
           {"quota: 101%", "like 25%"},
           {"quota: nan%", "like 25%"},
           {"quota: 25", "like 25%"},
           {"quota: 'memroy:25%'", "did you mean 'memory'"},
           {"quota: [25%, 1GiB]", "two for every tier"},
           {"ttl: 500ms", "at least 2s"},
           {"ttl: soon", "or off"},
       }) {
    EXPECT_TRUE(Fails(FromFile("tenants: [{name: a, user: 1001, " + keys + "}]"),
                      absl::StatusCode::kInvalidArgument, cause));
  }
}

}  // namespace
}  // namespace kvloft
