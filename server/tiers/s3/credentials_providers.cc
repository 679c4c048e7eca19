#include "server/tiers/s3/credentials_providers.h"

#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/credentials.h"
#include "common/status.h"
#include "server/tiers/s3/profiles.h"
#include "server/tiers/s3/replies.h"

namespace kvloft {
namespace {

// Something else may rotate the keys in a file.
constexpr absl::Duration kRereadAfter = absl::Minutes(1);
constexpr absl::Duration kStsStallLimit = absl::Seconds(5);

// One profile of the two shared files.
struct Profile {
  explicit Profile(const std::string& chosen)
      : name(chosen.empty() ? FirstVariable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}) : chosen),
        required(!name.empty()) {
    if (!required) name = "default";
  }

  static std::string PathOf(const char* variable, const char* file) {
    const std::string path = FirstVariable({variable});
    return path.empty() ? absl::StrCat(FirstVariable({"HOME"}), "/.aws/", file) : path;
  }

  absl::StatusOr<Fields> Read() const {
    Fields settings;
    bool found = false;
    for (const std::string& path : {credentials_path, config_path}) {
      if (access(path.c_str(), F_OK) != 0) continue;
      KVLOFT_ASSIGN_OR_RETURN(const std::string text, ReadCredentialFile(path));
      if (std::optional<Fields> section = ParseProfile(text, name)) {
        settings.merge(*section);
        found = true;
      }
    }
    if (found || !required) return settings;
    return InvalidArgument("neither ", credentials_path, " nor ", config_path, " has the profile '",
                           name, "'; correct profile or AWS_PROFILE");
  }

  std::string name;
  bool required;
  std::string credentials_path = PathOf("AWS_SHARED_CREDENTIALS_FILE", "credentials");
  std::string config_path = PathOf("AWS_CONFIG_FILE", "config");
};

absl::StatusOr<FetchedCredentials> Checked(AwsCredentials keys, absl::Duration refresh_after) {
  if (IsWellFormed(keys)) return FetchedCredentials{std::move(keys), refresh_after};
  return InvalidArgument("the access key or the secret key is missing, or the access key or the ",
                         "session token has a space or a control character");
}

CredentialsProvider FromVariables() {
  AwsCredentials keys{.access_key_id = FirstVariable({"AWS_ACCESS_KEY_ID"}),
                      .secret_access_key = FirstVariable({"AWS_SECRET_ACCESS_KEY"}),
                      .session_token = FirstVariable({"AWS_SESSION_TOKEN"})};
  return {"AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
          [keys = std::move(keys)] { return Checked(keys, absl::InfiniteDuration()); }};
}

CredentialsProvider FromFiles(const Profile& profile) {
  return {absl::StrCat("the profile '", profile.name, "'"),
          [profile]() -> absl::StatusOr<FetchedCredentials> {
            KVLOFT_ASSIGN_OR_RETURN(Fields settings, profile.Read());
            return Checked({.access_key_id = settings["aws_access_key_id"],
                            .secret_access_key = settings["aws_secret_access_key"],
                            .session_token = settings["aws_session_token"]},
                           kRereadAfter);
          }};
}

struct WebIdentity {
  std::string token_file;
  std::string role;
  std::string session;
};

absl::Status StatusOfStsError(const HttpReply& reply, const WebIdentity& identity) {
  const std::string code = ParseError(reply.text).code;
  const std::string answer = absl::StrCat("STS answered ", reply.status, " ", code);
  if (reply.status >= 500 || reply.status == 429 || code == "Throttling" ||
      code == "IDPCommunicationError") {
    return absl::UnavailableError(answer);
  }
  return absl::PermissionDeniedError(
      absl::StrCat(answer, "; check that the role ", identity.role, " trusts that token"));
}

absl::StatusOr<FetchedCredentials> AssumeRole(HttpClient& http, const Endpoint& sts,
                                              const WebIdentity& identity) {
  // The token is read each time, because the kubelet rotates it.
  KVLOFT_ASSIGN_OR_RETURN(const std::string token, ReadCredentialFile(identity.token_file));
  const std::string form =
      EncodeQuery({{"Action", "AssumeRoleWithWebIdentity"},
                   {"Version", "2011-06-15"},
                   {"RoleArn", identity.role},
                   {"RoleSessionName", identity.session.empty() ? "kvloft" : identity.session},
                   {"WebIdentityToken", std::string(absl::StripAsciiWhitespace(token))}});
  const ConstBytes body(reinterpret_cast<const std::byte*>(form.data()), form.size());
  const absl::StatusOr<HttpReply> reply =
      http.Call({.method = "POST",
                 .endpoint = sts,
                 .target = "/",
                 .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                 .body = {&body, 1},
                 .stall_limit = kStsStallLimit});
  if (!reply.ok()) return WithContext(sts.Url(), reply.status());
  if (!reply->succeeded()) return StatusOfStsError(*reply, identity);
  KVLOFT_ASSIGN_OR_RETURN(ExpiringCredentials role, ParseAssumedRole(reply->text));
  // The lifetime is measured on the server's clock, so that local skew does not matter.
  const absl::Duration lifetime = role.expiry - reply->date.value_or(absl::Now());
  return FetchedCredentials{std::move(role.keys), lifetime / 2, lifetime};
}

absl::StatusOr<CredentialsProvider> FromWebIdentity(WebIdentity identity, const std::string& region,
                                                    std::shared_ptr<HttpClient> http) {
  if (identity.role.empty()) {
    return InvalidArgument(
        "a web identity needs a role; set AWS_ROLE_ARN, or role_arn in its profile");
  }
  KVLOFT_ASSIGN_OR_RETURN(const Endpoint sts, FindEndpoint("sts", region));
  std::string name = absl::StrCat("the web identity in ", identity.token_file);
  return CredentialsProvider{std::move(name),
                             [http = std::move(http), sts, identity = std::move(identity)] {
                               return AssumeRole(*http, sts, identity);
                             }};
}

}  // namespace

std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const value = std::getenv(name);
    if (value != nullptr && *value != '\0') return std::string(absl::StripAsciiWhitespace(value));
  }
  return "";
}

absl::StatusOr<std::string> FindRegion(const std::string& profile) {
  std::string region = FirstVariable({"AWS_REGION", "AWS_DEFAULT_REGION"});
  if (region.empty() || !profile.empty()) {
    // An error in the files is ignored here. It is reported if the credentials come from them.
    Fields settings = Profile(profile).Read().value_or(Fields());
    if (!settings["region"].empty()) region = settings["region"];
  }
  if (region.empty()) return "us-east-1";
  if (IsWord(region)) return region;
  return InvalidArgument("AWS_REGION or the profile names no region; write it like eu-west-1");
}

absl::StatusOr<Endpoint> FindEndpoint(const std::string& service, const std::string& region) {
  const std::string own = absl::StrCat("AWS_ENDPOINT_URL_", absl::AsciiStrToUpper(service));
  for (const char* variable : {own.c_str(), "AWS_ENDPOINT_URL"}) {
    if (const std::string url = FirstVariable({variable}); !url.empty()) {
      absl::StatusOr<Endpoint> endpoint = Endpoint::Parse(url);
      return endpoint.ok() ? endpoint : WithContext(variable, endpoint.status());
    }
  }
  return Endpoint{.host = absl::StrCat(service, ".", region, ".amazonaws.com",
                                       absl::StartsWith(region, "cn-") ? ".cn" : "")};
}

absl::StatusOr<CredentialsProvider> FindCredentialsProvider(const std::string& profile,
                                                            const std::string& region,
                                                            std::shared_ptr<HttpClient> http) {
  if (profile.empty()) {
    if (!FirstVariable({"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}).empty()) {
      return FromVariables();
    }
    const WebIdentity identity{FirstVariable({"AWS_WEB_IDENTITY_TOKEN_FILE"}),
                               FirstVariable({"AWS_ROLE_ARN"}),
                               FirstVariable({"AWS_ROLE_SESSION_NAME"})};
    if (!identity.token_file.empty()) return FromWebIdentity(identity, region, std::move(http));
  }
  const Profile files(profile);
  KVLOFT_ASSIGN_OR_RETURN(Fields settings, files.Read());
  if (settings.contains("web_identity_token_file")) {
    return FromWebIdentity(
        {settings["web_identity_token_file"], settings["role_arn"], settings["role_session_name"]},
        region, std::move(http));
  }
  if (settings.contains("aws_access_key_id")) return FromFiles(files);
  return InvalidArgument(
      "found no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ",
      "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or put keys under [", files.name, "] in ",
      files.credentials_path, " (instance roles, SSO and credential_process are not used)");
}

}  // namespace kvloft
