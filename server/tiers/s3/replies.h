// Reads the XML that S3 and STS answer with. Pure functions of bytes that nobody vouches for.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/tiers/s3/sigv4.h"
#include "server/tiers/shared/object_store.h"

namespace kvloft {

// A page of ListObjectsV2. Names lose `prefix`, and those without it are left out.
absl::StatusOr<ObjectPage> ParseListing(absl::string_view xml, absl::string_view prefix);

struct ObjectVersion {
  std::string name;
  std::string id;  // Never empty. It is "null" for what was stored while versioning was off.
  bool is_delete_marker = false;
  bool is_latest = false;
};

struct VersionPage {
  std::vector<ObjectVersion> versions;
  std::string next;  // The key marker of the next page. Empty on the last.
};

// A page of ListObjectVersions, with names as in ParseListing.
absl::StatusOr<VersionPage> ParseVersions(absl::string_view xml, absl::string_view prefix);

// Each is a short word, or empty. The rest of an error may quote the request and so its token, and
// is never read.
struct AwsError {
  std::string code;
  std::string region;  // The bucket's, if the request named another.
};

AwsError ParseError(absl::string_view xml);

struct ExpiringKeys {
  AwsCredentials keys;
  absl::Time expiry;
};

// The answer to AssumeRoleWithWebIdentity.
absl::StatusOr<ExpiringKeys> ParseAssumedRole(absl::string_view xml);

// Whether it may be a region or an error's code, and so stand in a host name or a message.
bool IsWord(absl::string_view text);
// Whether the keys are there, and can stand in a header.
bool IsWellFormed(const AwsCredentials& keys);

}  // namespace kvloft
