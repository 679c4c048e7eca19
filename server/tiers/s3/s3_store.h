// The object store of a bucket on AWS S3, Ceph's gateway, MinIO or the like.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/tiers/s3/http_client.h"
#include "server/tiers/shared/object_store.h"

namespace kvloft {

struct S3Url {
  // Takes s3://BUCKET[/PREFIX]. An error does not quote `text`, which may hold a password.
  static absl::StatusOr<S3Url> Parse(absl::string_view text);
  std::string Text() const;

  std::string bucket;
  std::string prefix;  // Empty, or it ends with a slash.
};

enum class Addressing : uint8_t { kPath, kVirtualHost };

// What is left out is looked for where AWS's own tools look.
struct S3Options {
  S3Url url;
  std::optional<Endpoint> endpoint;
  std::string region;
  std::optional<Addressing> addressing;
  std::string ca_file;
  std::string profile;
  // More would save round trips, but they cost a server more for each byte.
  size_t parallel_reads = 48;
  // How long it may be that no byte moves. A read is tried again after half of it.
  absl::Duration timeout = absl::Seconds(10);
};

struct S3Store {
  std::unique_ptr<ObjectStore> objects;
  std::string detail;  // For people: where it lies.
};

// Makes no call to the server. InvalidArgument without credentials.
absl::StatusOr<S3Store> OpenS3Store(S3Options options);

}  // namespace kvloft
