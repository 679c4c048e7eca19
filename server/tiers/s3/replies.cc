#include "server/tiers/s3/replies.h"

#include <algorithm>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"

namespace kvloft {
namespace {

constexpr size_t kMaxWordBytes = 64;
constexpr size_t kMaxTokenBytes = 16384;

// Empty unless all of it is well-formed. pugixml expands no entity that a document declares.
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

}  // namespace

absl::StatusOr<ObjectPage> ParseListing(absl::string_view xml, absl::string_view prefix) {
  const pugi::xml_document document = Load(xml);
  const pugi::xml_node listing = document.child("ListBucketResult");
  // Anything else must not pass for an empty bucket, or for the end of one.
  const std::string truncated = Text(listing, "IsTruncated");
  if (truncated != "true" && truncated != "false") {
    return absl::UnavailableError("the answer is no S3 listing; check endpoint");
  }
  ObjectPage page;
  if (truncated == "true") {
    page.next = Text(listing, "NextContinuationToken");
    if (page.next.empty() || page.next.size() > kMaxTokenBytes) {
      return absl::UnavailableError(
          "the listing breaks off without a usable token; the server must have ListObjectsV2");
    }
  }
  const bool encoded = Text(listing, "EncodingType") == "url";
  for (const pugi::xml_node& object : listing.children("Contents")) {
    const char* const text = object.child_value("Key");
    const std::string key = encoded ? UrlDecoded(text) : text;
    if (absl::string_view name = key; absl::ConsumePrefix(&name, prefix) && !name.empty()) {
      page.names.emplace_back(name);
    }
  }
  return page;
}

AwsError ParseError(absl::string_view xml) {
  const pugi::xml_document document = Load(xml);
  pugi::xml_node error = document.child("Error");
  if (error.empty()) error = document.child("ErrorResponse").child("Error");  // STS's form.
  return {.code = Word(error, "Code"), .region = Word(error, "Region")};
}

absl::StatusOr<ExpiringKeys> ParseAssumedRole(absl::string_view xml) {
  const pugi::xml_document document = Load(xml);
  const pugi::xml_node node = document.first_element_by_path(
      "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials");
  ExpiringKeys role{.keys = {.access_key_id = Text(node, "AccessKeyId"),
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

bool IsWellFormed(const AwsKeys& keys) {
  const auto fits_header = [](const std::string& text) {
    return text.size() <= kMaxTokenBytes && std::ranges::all_of(text, absl::ascii_isgraph);
  };
  return !keys.access_key_id.empty() && !keys.secret_access_key.empty() &&
         fits_header(keys.access_key_id) && fits_header(keys.session_token);
}

}  // namespace kvloft
