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
  absl::Duration first_token;  // It is measured from the start of the call.
  // How many prompt tokens came from any cache, if the server reports it.
  std::optional<uint64_t> cached_tokens;
};

// Appends token ids that every vocabulary has. Equal seeds give equal ids.
void AppendRandomTokens(uint64_t seed, uint64_t count, std::vector<uint32_t>& tokens);

class CompletionServer {
 public:
  // `url` looks like http://HOST:PORT, with or without /v1. If `model` is empty, the first model
  // that the server lists is used.
  static absl::StatusOr<CompletionServer> Connect(std::string url, const std::string& model);

  // Returns the limit on a prompt plus its answer, if the server reports one.
  std::optional<uint64_t> max_tokens() const { return max_tokens_; }

  // Blocks until the whole answer has arrived.
  absl::StatusOr<Completion> Complete(absl::Span<const uint32_t> prompt,
                                      uint64_t output_tokens) const;

 private:
  std::string url_;
  std::string model_;
  std::optional<uint64_t> max_tokens_;
};

}  // namespace kvloft
