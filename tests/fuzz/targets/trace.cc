// The request traces of `kvloft plan` and `kvloft-bench`.

#include "workload/trace.h"

#include <cstdio>

#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

bool Run(absl::string_view input) {
  std::string text(input);
  std::FILE* const file = fmemopen(text.data(), text.size(), "r");
  const absl::StatusOr<std::vector<TraceRequest>> trace = ParseTrace(file, "trace");
  std::fclose(file);
  if (!trace.ok()) {
    Require(absl::IsInvalidArgument(trace.status()), "a refusal blames the file");
    return false;
  }
  for (const TraceRequest& request : *trace) {
    Require(request.chunk_ids.size() == request.input_tokens / kTraceChunkTokens,
            "a request has an id for each whole chunk");
  }
  return true;
}

std::vector<std::string> Seeds() {
  return {R"({"input_length": 1300, "output_length": 7, "hash_ids": [0, 1, 2]})"
          "\r\n"
          R"({"hash_ids": ["5", -1], "input_length": 1024.0, "x": [{"y": "\"[", "z": null}]})"};
}

const bool registered = Register({"trace", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
