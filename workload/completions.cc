#include "workload/completions.h"

#include <curl/curl.h>

#include <cstdlib>
#include <memory>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/credentials.h"
#include "common/size.h"
#include "common/status.h"
#include "workload/json_limits.h"
#include "workload/stopwatch.h"
#include "workload/trace.h"

namespace kvloft {
namespace {

using Json = nlohmann::json;

// The value of this environment variable is sent as a bearer token.
constexpr char kApiKeyVariable[] = "KVLOFT_SERVER_API_KEY";
// This range avoids the special tokens at either end of even the smallest vocabulary.
constexpr uint32_t kFirstTokenId = 256;
constexpr uint32_t kTokenIds = 240;
constexpr size_t kMaxUnreadBytes = 16 * kMiB;
constexpr long kConnectSeconds = 10;
constexpr long kSilentSeconds = 600;

// Removes whatever it can process from the front of the bytes received so far.
using Consume = absl::FunctionRef<void(std::string& unread)>;

struct Reply {
  Consume consume;
  std::string unread;
};

size_t Receive(char* data, size_t /*one*/, size_t size, void* context) {
  Reply& reply = *static_cast<Reply*>(context);
  if (reply.unread.size() > kMaxUnreadBytes) return 0;
  reply.consume(reply.unread.append(data, size));
  return size;
}

std::string Excerpt(absl::string_view text) { return absl::Utf8SafeCEscape(text.substr(0, 300)); }

// Sends a POST, or a GET if there is no body. Returns the part of the reply that was not consumed.
absl::StatusOr<std::string> Call(const std::string& url, const std::string& body, Consume consume) {
  const std::unique_ptr<CURL, void (*)(CURL*)> curl(curl_easy_init(), curl_easy_cleanup);
  if (curl == nullptr) return absl::InternalError("cannot start libcurl");
  curl_slist* headers = curl_slist_append(nullptr, "Content-Type: application/json");
  // Otherwise a long prompt takes one more round trip.
  headers = curl_slist_append(headers, "Expect:");
  if (const char* key = std::getenv(kApiKeyVariable)) {
    headers = curl_slist_append(headers, absl::StrCat("Authorization: Bearer ", key).c_str());
  }
  const absl::Cleanup free_headers = [headers] { curl_slist_free_all(headers); };
  Reply reply{consume, ""};
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, Receive);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &reply);
  if (const std::string ca_file = SystemCaFile(); !ca_file.empty()) {
    curl_easy_setopt(curl.get(), CURLOPT_CAINFO, ca_file.c_str());
  }
  if (!body.empty()) curl_easy_setopt(curl.get(), CURLOPT_POSTFIELDS, body.c_str());
  if (const CURLcode code = curl_easy_perform(curl.get()); code != CURLE_OK) {
    return absl::UnavailableError(
        absl::StrCat(url, ": ", curl_easy_strerror(code), "; check that the server runs there"));
  }
  long status = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
  if (status == 200) return std::move(reply.unread);
  return absl::UnavailableError(
      absl::StrCat(url, " answered ", status, ": ", Excerpt(reply.unread),
                   status == 401 ? absl::StrCat("; put its key in $", kApiKeyVariable) : ""));
}

// Returns a value without members if the text is not JSON, or exceeds the limits.
Json ParseAnswer(absl::string_view text) {
  return CheckJsonLimits(text).ok() ? Json::parse(text.begin(), text.end(), nullptr, false)
                                    : Json();
}

// Returns a JSON null if there is no such member.
const Json& At(const Json& object, const char* name) {
  static const Json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

// Parses the server-sent events of one reply.
class Events {
 public:
  void Consume(std::string& unread) {
    // An error's body is JSON or HTML rather than events. Leave it for the error message.
    if (absl::StartsWith(unread, "{") || absl::StartsWith(unread, "<")) return;
    for (size_t end = unread.find('\n'); end != std::string::npos; end = unread.find('\n')) {
      absl::string_view line(unread.data(), end);
      if (absl::ConsumePrefix(&line, "data:")) Take(line);
      unread.erase(0, end + 1);
    }
  }

  absl::StatusOr<Completion> Result() const {
    if (!error_.empty()) return absl::UnavailableError("the answer broke off: " + error_);
    if (first_token_) return Completion{*first_token_, cached_tokens_};
    return absl::UnavailableError("no token was streamed; the server must support \"stream\"");
  }

 private:
  void Take(absl::string_view text) {
    const Json event = ParseAnswer(text);
    if (!At(event, "error").is_null()) error_ = Excerpt(text);
    if (!first_token_ && !At(event, "choices").empty()) first_token_ = stopwatch_.elapsed();
    const Json& cached = At(At(At(event, "usage"), "prompt_tokens_details"), "cached_tokens");
    if (cached.is_number_unsigned()) cached_tokens_ = cached.get<uint64_t>();
  }

  Stopwatch stopwatch_;
  std::optional<absl::Duration> first_token_;
  std::optional<uint64_t> cached_tokens_;
  std::string error_;
};

}  // namespace

void AppendRandomTokens(uint64_t seed, uint64_t count, std::vector<uint32_t>& tokens) {
  for (uint64_t i = 0; i < count; ++i) {
    tokens.push_back(kFirstTokenId + ChainHash(seed, i) % kTokenIds);
  }
}

absl::StatusOr<CompletionServer> CompletionServer::Connect(std::string url,
                                                           const std::string& model) {
  if (!absl::StrContains(url, "://")) url = "http://" + url;
  if (!absl::StartsWith(url, "http://") && !absl::StartsWith(url, "https://")) {
    return InvalidArgument("'", url, "' is no server's URL; write it like http://127.0.0.1:8000");
  }
  CompletionServer server;
  server.url_ = absl::StrCat(absl::StripSuffix(absl::StripSuffix(url, "/"), "/v1"), "/v1");
  KVLOFT_ASSIGN_OR_RETURN(const std::string text,
                          Call(server.url_ + "/models", "", [](std::string& /*unread*/) {}));
  const Json listing = ParseAnswer(text);
  for (const Json& entry : At(listing, "data")) {
    const Json& id = At(entry, "id");
    if (!id.is_string() || (!model.empty() && id != model)) continue;
    server.model_ = id.get<std::string>();
    const Json& limit = At(entry, "max_model_len");
    if (limit.is_number_unsigned()) server.max_tokens_ = limit.get<uint64_t>();
    return server;
  }
  return InvalidArgument(server.url_, "/models lists no model", model.empty() ? "" : " named ",
                         model, ": ", Excerpt(text));
}

absl::StatusOr<Completion> CompletionServer::Complete(absl::Span<const uint32_t> prompt,
                                                      uint64_t output_tokens) const {
  const Json request = {{"model", model_},
                        {"prompt", std::vector<uint32_t>(prompt.begin(), prompt.end())},
                        {"max_tokens", output_tokens},
                        {"ignore_eos", true},
                        {"temperature", 0},
                        {"stream", true},
                        {"stream_options", {{"include_usage", true}}}};
  const std::string body = request.dump();
  const std::string url = url_ + "/completions";
  Events events;
  KVLOFT_RETURN_IF_ERROR(
      Call(url, body, [&](std::string& unread) { events.Consume(unread); }).status());
  absl::StatusOr<Completion> completion = events.Result();
  if (!completion.ok()) return WithContext(url, completion.status());
  return completion;
}

}  // namespace kvloft
