#include "bench/generate.h"

#include <functional>
#include <numeric>
#include <queue>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "workload/trace.h"

namespace kvloft::bench {
namespace {

constexpr uint64_t kSystemPrompts = 3;
constexpr uint64_t kSystemPromptChunks = 4;
constexpr uint64_t kMeanArrivalMs = 4000;

struct Conversation {
  uint32_t turns = 0;
  uint64_t tokens = 0;
  std::vector<uint64_t> chunk_ids;
};

}  // namespace

void GenerateTrace(const Workload& workload, std::ostream& output) {
  std::mt19937_64 random(workload.seed);
  // The C++ standard fixes the output of mt19937_64 but not that of the distributions, so we avoid
  // those.
  const auto between = [&](uint64_t low, uint64_t high) { return low + random() % (high - low); };
  // Traces of different seeds share no chunk, and every id is exact as a double.
  const uint64_t first_id = workload.seed % (1 << 20) << 32;
  uint64_t next_id = first_id + kSystemPrompts * kSystemPromptChunks;

  using Turn = std::pair<uint64_t, size_t>;  // The time of a turn, and its conversation.
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> due;
  std::vector<Conversation> conversations(workload.conversations);
  uint64_t arrival_ms = 0;
  for (size_t i = 0; i < conversations.size(); ++i) {
    std::vector<uint64_t>& ids = conversations[i].chunk_ids;
    ids.resize(kSystemPromptChunks);
    std::iota(ids.begin(), ids.end(), first_id + between(0, kSystemPrompts) * kSystemPromptChunks);
    conversations[i].tokens = kSystemPromptChunks * kTraceChunkTokens;
    due.emplace(arrival_ms, i);
    arrival_ms += between(0, 2 * kMeanArrivalMs);
  }

  while (!due.empty() && output) {
    const auto [now_ms, index] = due.top();
    due.pop();
    Conversation& talk = conversations[index];
    talk.tokens += between(100, 2500);
    const uint64_t answer_tokens = between(100, 800);
    // A partial chunk becomes a different chunk once it has grown, so its id is dropped after this
    // turn.
    while (talk.chunk_ids.size() * kTraceChunkTokens < talk.tokens) {
      talk.chunk_ids.push_back(next_id++);
    }
    output << absl::StrFormat(
                  R"({"timestamp": %d, "input_length": %d, "output_length": %d, "hash_ids": [%s]})",
                  now_ms, talk.tokens, answer_tokens, absl::StrJoin(talk.chunk_ids, ", "))
           << '\n';
    talk.chunk_ids.resize(talk.tokens / kTraceChunkTokens);
    talk.tokens += answer_tokens;
    if (++talk.turns < workload.turns) {
      due.emplace(now_ms + between(5'000, 60'000), index);
    } else {
      talk = {};
    }
  }
}

}  // namespace kvloft::bench
