// Finds credentials, the region and endpoints where AWS's own tools look: in environment variables,
// the shared files and a web identity. It never asks an instance's or a container's metadata
// service. Any thread may call these functions.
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

struct FetchedCredentials {
  AwsCredentials keys;
  absl::Duration refresh_after = absl::InfiniteDuration();
  absl::Duration lifetime = absl::InfiniteDuration();
};

struct CredentialsProvider {
  std::string name;  // Names the provider in error messages.
  // It may block on a file or on STS.
  std::function<absl::StatusOr<FetchedCredentials>()> fetch;
};

// Returns the first of these environment variables that is set and not empty, or else "".
std::string FirstVariable(std::initializer_list<const char*> names);

// In the following, `profile` is the tier's own setting. Unless it is empty, it takes precedence
// over the environment variables.

absl::StatusOr<std::string> FindRegion(const std::string& profile);
// Returns AWS_ENDPOINT_URL_<SERVICE> or AWS_ENDPOINT_URL if one is set, and otherwise AWS's own
// endpoint, such as https://sts.eu-west-1.amazonaws.com.
absl::StatusOr<Endpoint> FindEndpoint(const std::string& service, const std::string& region);
// Fails with InvalidArgument if no credentials are configured.
absl::StatusOr<CredentialsProvider> FindCredentialsProvider(const std::string& profile,
                                                            const std::string& region,
                                                            std::shared_ptr<HttpClient> http);

}  // namespace kvloft
