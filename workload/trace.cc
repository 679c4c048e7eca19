#include "workload/trace.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/filereadstream.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/keys.h"
#include "common/size.h"
#include "common/status.h"
#include "workload/json_limits.h"
#include "workload/progress.h"

namespace kvloft {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxLineBytes = 64 * kMiB;
constexpr uint64_t kMaxChunks = 131072;  // The protocol's limit on the keys of a call.
constexpr char kExample[] = R"({"input_length": 1300, "hash_ids": [0, 1, 2]})";

// Splits a file into lines that end in LF, CRLF or CR. RapidJSON's stream reads the encoding.
// The fields that matter are ASCII, so every other code unit becomes a question mark, and the
// text of the remaining fields can never make a line invalid.
class LineReader {
 public:
  explicit LineReader(std::FILE* file) : bytes_(file, buffer_.data(), buffer_.size()) {}

  // Returns false at the end of the file. It cuts off a line that exceeds kMaxLineBytes.
  bool Next(std::string& line) {
    line.clear();
    int next = NextCharacter();
    if (after_return_ && next == '\n') next = NextCharacter();
    if (next == EOF) return false;
    for (; next != EOF && next != '\n' && next != '\r'; next = NextCharacter()) {
      line.push_back(static_cast<char>(next));
      if (line.size() > kMaxLineBytes) break;
    }
    after_return_ = next == '\r';
    // Joining files with cat leaves the three bytes of a byte-order mark before later lines too.
    if (absl::StartsWith(line, "???")) line.erase(0, 3);
    return true;
  }

  uint64_t bytes_read() const { return bytes_.Tell(); }

 private:
  int NextCharacter() {
    // The stream returns 0 both for a NUL and at its end, but only a NUL advances it.
    const size_t position = bytes_.Tell();
    const uint32_t unit = text_.Take();
    if (unit == 0 && bytes_.Tell() == position) return EOF;
    return unit < 0x80 ? static_cast<int>(unit) : '?';
  }

  std::vector<char> buffer_ = std::vector<char>(64 * kKiB);
  rapidjson::FileReadStream bytes_;
  rapidjson::AutoUTFInputStream<uint32_t, rapidjson::FileReadStream> text_{bytes_};
  bool after_return_ = false;
};

std::string Describe(const Json& value) {
  if (value.is_structured()) return absl::StrCat("an ", value.type_name());
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= 40 ? text : text.substr(0, 40) + "...";
}

// A negative number wraps around, as a signed hash should. Tools that go through a table of
// floating-point numbers write 1300.0, and those that fear for 64-bit numbers write "1300".
std::optional<uint64_t> WholeNumber(const Json& value) {
  if (value.is_number_integer()) return value.get<uint64_t>();
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
    return static_cast<int64_t>(number);
  }
  if (!value.is_string()) return std::nullopt;
  const auto& text = value.get_ref<const std::string&>();
  if (uint64_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  if (int64_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  return std::nullopt;
}

absl::StatusOr<Json> ParseObject(absl::string_view line) {
  if (const absl::Status bounded = CheckJsonLimits(line); !bounded.ok()) {
    return InvalidArgument(bounded.message(), "; write one request a line, like ", kExample);
  }
  Json object;
  try {
    object = Json::parse(line.begin(), line.end());
  } catch (const Json::exception& error) {
    // The library's text starts with its own code and a line number of 1.
    absl::string_view cause = error.what();
    if (const size_t column = cause.find("column "); column != absl::string_view::npos) {
      cause.remove_prefix(column);
    }
    return InvalidArgument("not JSON (", cause.substr(0, 160), "); write one request a line, like ",
                           kExample);
  }
  if (object.is_object()) return object;
  return InvalidArgument("the line is ", Describe(object), "; write one request a line, like ",
                         kExample);
}

absl::StatusOr<uint64_t> Tokens(const Json& object, const char* field) {
  const Json& length = object[field];
  const std::optional<uint64_t> tokens = WholeNumber(length);
  if (tokens && *tokens <= kMaxChunks * kTraceChunkTokens) return *tokens;
  return InvalidArgument(field, " is ", Describe(length),
                         "; it must be a whole number of tokens from 0 to ",
                         kMaxChunks * kTraceChunkTokens);
}

// The ids are nearly all of a trace, and the JSON library takes several times as long over them.
// So where a line's only array is a list of plain numbers under that name, they are read here, and
// `rest` is the line without them. Otherwise nothing is.
std::optional<std::vector<uint64_t>> TakePlainIds(absl::string_view line, std::string& rest) {
  const size_t open = line.find('[');
  const size_t close = line.find(']');
  if (close == absl::string_view::npos || open > close ||
      line.find('[', close) != absl::string_view::npos ||
      !absl::EndsWith(absl::StripTrailingAsciiWhitespace(line.substr(0, open)), R"("hash_ids":)")) {
    return std::nullopt;
  }
  std::vector<uint64_t> ids;
  for (const char *next = &line[open], *end = &line[close]; next != end;) {
    if (ids.size() > kMaxChunks || (!ids.empty() && *next != ',')) return std::nullopt;
    next += next[1] == ' ' ? 2 : 1;
    const std::from_chars_result read = std::from_chars(next, end, ids.emplace_back());
    if (read.ec != std::errc()) return std::nullopt;
    next = read.ptr;
  }
  rest = absl::StrCat(line.substr(0, open + 1), line.substr(close));
  return ids;
}

absl::StatusOr<std::vector<uint64_t>> Ids(const Json& values) {
  if (!values.is_array()) {
    return InvalidArgument("hash_ids is ", Describe(values),
                           "; it must be an array like [0, 1, 2]");
  }
  std::vector<uint64_t> ids;
  for (const Json& value : values) {
    const std::optional<uint64_t> id = WholeNumber(value);
    if (!id) {
      return InvalidArgument("hash_ids has ", Describe(value), "; an id is a 64-bit whole number");
    }
    ids.push_back(*id);
  }
  return ids;
}

absl::StatusOr<TraceRequest> ParseRequest(absl::string_view line) {
  if (line.size() > kMaxLineBytes) {
    return InvalidArgument("the line is longer than ", FormatSize(kMaxLineBytes),
                           "; write one request a line");
  }
  if (absl::StartsWith(line, "\x1F?")) return InvalidArgument("it is gzipped; unpack it first");
  std::string rest;
  std::optional<std::vector<uint64_t>> ids = TakePlainIds(line, rest);
  Json object = ids && CheckJsonLimits(rest).ok() ? Json::parse(rest, nullptr, false) : Json();
  if (!object.contains("hash_ids") || !object["hash_ids"].is_array()) {
    ids.reset();
    KVLOFT_ASSIGN_OR_RETURN(object, ParseObject(line));
  }
  for (const char* field : {"input_length", "hash_ids"}) {
    if (object.contains(field)) continue;
    return InvalidArgument(field, " is missing; a request looks like ", kExample);
  }
  TraceRequest request;
  KVLOFT_ASSIGN_OR_RETURN(request.input_tokens, Tokens(object, "input_length"));
  if (object.contains("output_length") && !object["output_length"].is_null()) {
    KVLOFT_ASSIGN_OR_RETURN(request.output_tokens, Tokens(object, "output_length"));
  }
  if (!ids) {
    KVLOFT_ASSIGN_OR_RETURN(ids, Ids(object["hash_ids"]));
  }
  // Ids for blocks of another size would give a hit rate that means nothing.
  const uint64_t whole_chunks = request.input_tokens / kTraceChunkTokens;
  if (ids->size() != whole_chunks && ids->size() != whole_chunks + 1) {
    return InvalidArgument("hash_ids has ", ids->size(), " ids, but an input_length of ",
                           request.input_tokens, " needs ",
                           (request.input_tokens + kTraceChunkTokens - 1) / kTraceChunkTokens,
                           ", one for every ", kTraceChunkTokens, " tokens");
  }
  request.chunk_ids.assign(ids->data(), ids->data() + whole_chunks);
  return request;
}

}  // namespace

std::vector<Key> KeysOf(const TraceRequest& request) {
  std::vector<uint32_t> halves;
  halves.reserve(2 * request.chunk_ids.size());
  for (const uint64_t id : request.chunk_ids) {
    halves.push_back(static_cast<uint32_t>(id));
    halves.push_back(static_cast<uint32_t>(id >> 32));
  }
  return ChainKeys(halves, 2);
}

std::vector<uint64_t> HashesOf(const TraceRequest& request) {
  std::vector<uint64_t> hashes = request.chunk_ids;
  uint64_t before = 0;
  for (uint64_t& hash : hashes) before = hash = ChainHash(before, hash);
  return hashes;
}

std::vector<Reuse> FindReuse(absl::Span<const TraceRequest> trace) {
  ProgressBar progress("Finding shared prefixes", trace.size());
  std::vector<Reuse> found(trace.size());
  absl::flat_hash_map<uint64_t, uint32_t> last_request;
  for (uint32_t index = 0; index < trace.size(); ++index) {
    const std::vector<uint64_t> hashes = HashesOf(trace[index]);
    auto fresh = std::ranges::partition_point(
        hashes, [&](uint64_t hash) { return last_request.contains(hash); });
    if (fresh != hashes.begin()) {
      found[index] = {static_cast<uint32_t>(fresh - hashes.begin()),
                      index - std::exchange(last_request[*std::prev(fresh)], index)};
    }
    for (; fresh != hashes.end(); ++fresh) last_request[*fresh] = index;
    progress.Show(index);
  }
  return found;
}

absl::StatusOr<std::vector<TraceRequest>> ParseTrace(std::FILE* file, const std::string& name,
                                                     uint64_t size_bytes) {
  std::vector<TraceRequest> requests;
  LineReader reader(file);
  ProgressBar progress("Reading MiB", size_bytes / kMiB);
  std::string line;
  for (uint64_t number = 1; reader.Next(line) && std::ferror(file) == 0; ++number) {
    if (line.size() <= kMaxLineBytes && absl::StripAsciiWhitespace(line).empty()) continue;
    absl::StatusOr<TraceRequest> request = ParseRequest(line);
    if (!request.ok()) return WithContext(absl::StrCat(name, ":", number), request.status());
    requests.push_back(*std::move(request));
    progress.Show(reader.bytes_read() / kMiB);
  }
  if (std::ferror(file) != 0) {
    return InvalidArgument(ErrnoError("cannot read the trace ", name).message());
  }
  if (requests.empty()) {
    return InvalidArgument(name, " has no requests; write one a line, like ", kExample);
  }
  return requests;
}

absl::StatusOr<std::vector<TraceRequest>> ReadTrace(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"),
                                                             std::fclose);
  if (!file) return InvalidArgument(ErrnoError("cannot open the trace ", path).message());
  std::error_code unknown;
  const uint64_t size_bytes = std::filesystem::file_size(path, unknown);
  return ParseTrace(file.get(), path, unknown ? 0 : size_bytes);
}

}  // namespace kvloft
