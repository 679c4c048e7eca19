// Where AWS's own tools look for keys and a region: the variables, the shared files and web
// identity. It never asks an instance's or a container's metadata service.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/tiers/s3/http_client.h"
#include "server/tiers/s3/sigv4.h"

namespace kvloft {

struct FetchedKeys {
  AwsCredentials keys;
  absl::Duration refresh_after = absl::InfiniteDuration();
  absl::Duration lifetime = absl::InfiniteDuration();
};

struct CredentialsProvider {
  std::string name;  // For people.
  // May wait for a file or for STS.
  std::function<absl::StatusOr<FetchedKeys>()> fetch;
};

// The first of these variables that is set and not empty, or else "".
std::string FirstVariable(std::initializer_list<const char*> names);

// In the following, `profile` is the tier's own setting. If it is not empty, it goes before the
// variables.

absl::StatusOr<std::string> FindRegion(const std::string& profile);
// Such as https://sts.eu-west-1.amazonaws.com, unless one of AWS_ENDPOINT_URL_<SERVICE> and
// AWS_ENDPOINT_URL is set.
absl::StatusOr<Endpoint> FindEndpoint(const std::string& service, const std::string& region);
// InvalidArgument if there is none.
absl::StatusOr<CredentialsProvider> FindKeySource(const std::string& profile,
                                                  const std::string& region,
                                                  std::shared_ptr<HttpClient> http);

}  // namespace kvloft
