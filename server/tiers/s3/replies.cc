#include "server/tiers/s3/replies.h"

#include <algorithm>
#include <pugixml.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr size_t kMaxWordBytes = 64;
constexpr size_t kMaxTokenBytes = 16384;

// The document is empty unless the XML is well-formed. pugixml expands no entity that a document
// declares, so an entity bomb is harmless.
pugi::xml_document Load(absl::string_view xml) {
  pugi::xml_document document;
  if (!document.load_buffer(xml.data(), xml.size(), pugi::parse_default, pugi::encoding_utf8)) {
    document.reset();
  }
  return document;
}

std::string Text(const pugi::xml_node& parent, const char* name) {
  return std::string(absl::StripAsciiWhitespace(parent.child_value(name)));
}

std::string Word(const pugi::xml_node& parent, const char* name) {
  const std::string text = Text(parent, name);
  return IsWord(text) ? text : "";
}

std::string UrlDecoded(absl::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '%' && at + 2 < text.size() && absl::ascii_isxdigit(text[at + 1]) &&
        absl::ascii_isxdigit(text[at + 2])) {
      decoded += absl::HexStringToBytes(text.substr(at + 1, 2));
      at += 2;
    } else {
      decoded += text[at] == '+' ? ' ' : text[at];
    }
  }
  return decoded;
}

// Returns "" for an object outside the prefix.
std::string NameOf(const pugi::xml_node& object, bool encoded, absl::string_view prefix) {
  const char* const text = object.child_value("Key");
  const std::string key = encoded ? UrlDecoded(text) : text;
  absl::string_view name = key;
  return absl::ConsumePrefix(&name, prefix) ? std::string(name) : "";
}

// Returns the token in `element` at which the next page begins, or "" on the last page.
absl::StatusOr<std::string> NextPage(const pugi::xml_node& listing, const char* element,
                                     const char* call) {
  // A malformed reply must not be taken for an empty bucket, or for the end of a listing.
  const std::string truncated = Text(listing, "IsTruncated");
  if (truncated == "false") return "";
  if (truncated != "true") {
    return absl::UnavailableError("the answer is no S3 listing; check endpoint");
  }
  std::string next = Text(listing, element);
  if (!next.empty() && next.size() <= kMaxTokenBytes) return next;
  return absl::UnavailableError(
      absl::StrCat("the listing breaks off without a usable token; the server must have ", call));
}

}  // namespace

absl::StatusOr<ObjectPage> ParseListing(absl::string_view xml, absl::string_view prefix) {
  const pugi::xml_document document = Load(xml);
  const pugi::xml_node listing = document.child("ListBucketResult");
  ObjectPage page;
  KVLOFT_ASSIGN_OR_RETURN(page.next, NextPage(listing, "NextContinuationToken", "ListObjectsV2"));
  const bool encoded = Text(listing, "EncodingType") == "url";
  for (const pugi::xml_node& object : listing.children("Contents")) {
    std::string name = NameOf(object, encoded, prefix);
    if (!name.empty()) page.names.push_back(std::move(name));
  }
  return page;
}

absl::StatusOr<VersionPage> ParseVersions(absl::string_view xml, absl::string_view prefix) {
  const pugi::xml_document document = Load(xml);
  const pugi::xml_node listing = document.child("ListVersionsResult");
  VersionPage page;
  KVLOFT_ASSIGN_OR_RETURN(page.next, NextPage(listing, "NextKeyMarker", "ListObjectVersions"));
  const bool encoded = Text(listing, "EncodingType") == "url";
  if (encoded) page.next = UrlDecoded(page.next);
  for (const pugi::xml_node& entry : listing.children()) {
    const absl::string_view kind = entry.name();
    if (kind != "Version" && kind != "DeleteMarker") continue;
    ObjectVersion version{.name = NameOf(entry, encoded, prefix),
                          .id = Text(entry, "VersionId"),
                          .is_delete_marker = kind == "DeleteMarker",
                          .is_latest = Text(entry, "IsLatest") == "true"};
    // A delete without the id would only add a delete marker.
    if (version.id.empty() || version.id.size() > kMaxTokenBytes) {
      return absl::UnavailableError(
          "the listing has a version without a usable id; check endpoint");
    }
    if (!version.name.empty()) page.versions.push_back(std::move(version));
  }
  return page;
}

AwsError ParseError(absl::string_view xml) {
  const pugi::xml_document document = Load(xml);
  pugi::xml_node error = document.child("Error");
  if (error.empty()) error = document.child("ErrorResponse").child("Error");  // STS's form.
  return {.code = Word(error, "Code"), .region = Word(error, "Region")};
}

absl::StatusOr<ExpiringCredentials> ParseAssumedRole(absl::string_view xml) {
  const pugi::xml_document document = Load(xml);
  const pugi::xml_node node = document.first_element_by_path(
      "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials");
  ExpiringCredentials role{.keys = {.access_key_id = Text(node, "AccessKeyId"),
                                    .secret_access_key = Text(node, "SecretAccessKey"),
                                    .session_token = Text(node, "SessionToken")}};
  if (!IsWellFormed(role.keys) ||
      !absl::ParseTime(absl::RFC3339_full, Text(node, "Expiration"), &role.expiry, nullptr)) {
    return absl::UnavailableError("the answer holds no credentials; check the STS endpoint");
  }
  return role;
}

bool IsWord(absl::string_view text) {
  return !text.empty() && text.size() <= kMaxWordBytes && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  });
}

bool IsWellFormed(const AwsCredentials& keys) {
  const auto fits_header = [](const std::string& text) {
    return text.size() <= kMaxTokenBytes && std::ranges::all_of(text, absl::ascii_isgraph);
  };
  return !keys.access_key_id.empty() && !keys.secret_access_key.empty() &&
         fits_header(keys.access_key_id) && fits_header(keys.session_token);
}

}  // namespace kvloft
