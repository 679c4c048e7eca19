// What S3 and STS answer, and the files that hold credentials. Nothing from them may break out of a
// header or a host name. Each parser gets the whole input.

#include "server/tiers/s3/replies.h"

#include "absl/strings/ascii.h"
#include "common/credentials.h"
#include "server/tiers/s3/profiles.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

bool FitsHeader(const std::string& text) { return std::ranges::all_of(text, absl::ascii_isgraph); }

bool CheckListing(absl::string_view xml) {
  const absl::StatusOr<ObjectPage> all = ParseListing(xml, "");
  const absl::StatusOr<ObjectPage> ours = ParseListing(xml, "kv/");
  Require(all.ok() == ours.ok(), "a listing is one whatever the prefix");
  if (!all.ok()) return false;
  std::vector<std::string> expected;
  for (const std::string& name : all->names) {
    Require(!name.empty(), "no name is empty");
    if (name.starts_with("kv/") && name != "kv/") expected.push_back(name.substr(3));
  }
  Require(ours->names == expected, "exactly the names under the prefix are ours");
  return true;
}

bool CheckVersions(absl::string_view xml) {
  const absl::StatusOr<VersionPage> all = ParseVersions(xml, "");
  const absl::StatusOr<VersionPage> ours = ParseVersions(xml, "kv/");
  Require(all.ok() == ours.ok(), "a listing of versions is one whatever the prefix");
  if (!all.ok()) return false;
  std::vector<std::string> expected;
  for (const ObjectVersion& version : all->versions) {
    Require(!version.name.empty() && !version.id.empty(), "a version has a name and an id");
    if (version.name.starts_with("kv/") && version.name != "kv/") {
      expected.push_back(version.name.substr(3));
    }
  }
  Require(std::ranges::equal(ours->versions, expected, {}, &ObjectVersion::name),
          "exactly the versions under the prefix are ours");
  return true;
}

bool CheckError(absl::string_view xml) {
  const AwsError error = ParseError(xml);
  for (const std::string& word : {error.code, error.region}) {
    Require(FitsHeader(word) && word.find_first_of("/:@?#") == std::string::npos,
            "a code or a region can stand in a host name");
  }
  return !error.code.empty();
}

bool CheckRole(absl::string_view xml) {
  const absl::StatusOr<ExpiringCredentials> role = ParseAssumedRole(xml);
  if (!role.ok()) return false;
  Require(!role->keys.secret_access_key.empty() && FitsHeader(role->keys.access_key_id) &&
              FitsHeader(role->keys.session_token),
          "keys can stand in a header");
  return true;
}

bool CheckProfile(absl::string_view text) {
  const std::optional<Fields> profile = ParseProfile(text, "default");
  if (!profile) return false;
  for (const auto& [key, value] : *profile) {
    Require((key + value).find('\n') == std::string::npos, "a setting is one line");
  }
  return true;
}

bool CheckTokens(absl::string_view text) {
  const absl::StatusOr<std::vector<std::string>> tokens = ParseTokens(text);
  if (!tokens.ok()) return false;
  for (const std::string& token : *tokens) {
    Require(!token.empty() && FitsHeader(token), "a token can stand in a header");
  }
  return true;
}

bool Run(absl::string_view input) {
  bool accepted = false;
  for (const auto check :
       {CheckListing, CheckVersions, CheckError, CheckRole, CheckProfile, CheckTokens}) {
    accepted = check(input) || accepted;
  }
  return accepted;
}

std::vector<std::string> Seeds() {
  return {
      ("<?xml version=\"1.0\"?><ListBucketResult><IsTruncated>true</IsTruncated>"
       "<NextContinuationToken>a&amp;b</NextContinuationToken><EncodingType>url</EncodingType>"
       "<Contents><Key>kv%2Fpacks/a+b</Key></Contents><Contents><Key>other</Key></Contents>"
       "</ListBucketResult>"),
      ("<ListVersionsResult><IsTruncated>true</IsTruncated><NextKeyMarker>kv%2Fb</NextKeyMarker>"
       "<EncodingType>url</EncodingType><DeleteMarker><Key>kv%2Fa</Key><VersionId>1</VersionId>"
       "<IsLatest>true</IsLatest></DeleteMarker><Version><Key>other</Key>"
       "<VersionId>null</VersionId></Version></ListVersionsResult>"),
      "<Error> <Code>PermanentRedirect</Code> <Region>eu-west-1</Region> </Error>",
      "<ErrorResponse> <Error><Code>ExpiredToken</Code></Error> </ErrorResponse>",
      ("<AssumeRoleWithWebIdentityResponse> <AssumeRoleWithWebIdentityResult><Credentials>"
       "<AccessKeyId>id</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
       "<SessionToken>token</SessionToken><Expiration>2030-01-01T00:00:00Z</Expiration>"
       "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"),
      "[profile other]\nregion = a\n; note\n[default]\naws_access_key_id = id\ns3 =\n  x = y\n",
      "# The new one\n0123456789abcdef0123456789abcdef\n\n"};
}

const bool registered = Register({"replies", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
