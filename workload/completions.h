// Calls the completions endpoint of an OpenAI-compatible server. Any thread may call it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace kvloft {

struct Completion {
  absl::Duration first_token;  // From the start of the call.
  // Of the prompt, from any cache. Nothing if the server does not say.
  std::optional<uint64_t> cached_tokens;
};

// Appends token ids that every vocabulary has. Equal seeds give equal ids.
void AppendRandomTokens(uint64_t seed, uint64_t count, std::vector<uint32_t>& tokens);

class CompletionServer {
 public:
  // `url` is like http://HOST:PORT, with or without /v1. With no `model`, it takes the first that
  // the server lists.
  static absl::StatusOr<CompletionServer> Connect(std::string url, const std::string& model);

  // Of a prompt with its answer, if the server says.
  std::optional<uint64_t> max_tokens() const { return max_tokens_; }

  // Returns when the whole answer has come.
  absl::StatusOr<Completion> Complete(absl::Span<const uint32_t> prompt,
                                      uint64_t output_tokens) const;

 private:
  std::string url_;
  std::string model_;
  std::optional<uint64_t> max_tokens_;
};

}  // namespace kvloft
