// What a peer answers to a read. Every chunk is answered once, and only with its own bytes.

#include <array>

#include "server/tiers/peer/answers.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

// The code has no least size, and small chunks keep the inputs short.
constexpr std::array<uint32_t, 3> kSizes = {24, 7, 40};
constexpr size_t kExtentBytes = 20;

// Its numbers, its labels and its data follow.
struct Message {
  uint8_t found;
  uint8_t labels_bytes;
  uint8_t data_bytes;
};

ChunkInfo ChunkAt(size_t index) {
  return {.id = {.key = {{static_cast<char>(index)}}}, .size_bytes = kSizes[index]};
}

std::string TakeBytes(absl::string_view& input, size_t size_bytes) {
  std::string bytes(input.substr(0, size_bytes));
  input.remove_prefix(bytes.size());
  return bytes;
}

absl::Status AddMessage(absl::string_view& input, IncomingChunks& incoming) {
  const auto message = Take<Message>(input);
  std::vector<uint32_t> found(message.found);
  for (uint32_t& number : found) number = Take<uint32_t>(input);
  const std::string labels = TakeBytes(input, message.labels_bytes);
  const absl::StatusOr<FindResult> findings =
      ParseFindResponse(kSizes.size(), found,
                        labels.substr(0, labels.size() / sizeof(SentReadResult) * sizeof(Origin)));
  Require(!findings.ok() || findings->size() == kSizes.size(), "each question has one finding");
  return incoming.Add(found, labels, TakeBytes(input, message.data_bytes));
}

bool Run(absl::string_view input) {
  // Each extent is an allocation of its own, so that a sanitizer sees past its end.
  std::vector<std::vector<std::byte>> extents(2 * kSizes.size(),
                                              std::vector<std::byte>(kExtentBytes));
  std::array<int, kSizes.size()> answers{};
  std::vector<PeerRead> reads;
  for (size_t i = 0; i < kSizes.size(); ++i) {
    const std::vector<Bytes> pages = {Bytes(extents[2 * i]), Bytes(extents[2 * i + 1])};
    reads.push_back(
        {{ChunkAt(i).id, kSizes[i]}, pages, [&, i, pages](absl::StatusOr<ReadResult> label) {
           ++answers[i];
           Require(!label.ok() || label->checksum == Checksum(ChunkAt(i), pages),
                   "a chunk that arrives has passed its checksum");
         }});
  }
  IncomingChunks incoming(std::move(reads));
  absl::Status status;
  while (status.ok() && !input.empty()) status = AddMessage(input, incoming);
  status.Update(incoming.CheckComplete());
  incoming.End(absl::UnavailableError("the call has ended"));
  for (const int count : answers) Require(count == 1, "each read is answered once");
  return status.ok();
}

std::string LabelOf(size_t index) {
  std::vector<std::byte> bytes(kSizes[index], std::byte{'x'});
  return Packed(SentReadResult{Checksum(ChunkAt(index), {Bytes(bytes)})});
}

std::vector<std::string> Seeds() {
  return {Packed(Message{}), Packed(Message{2, 2 * sizeof(SentReadResult), 30}, 0U, 2U) +
                                 LabelOf(0) + LabelOf(2) + std::string(30, 'x') +
                                 Packed(Message{0, 0, 34}) + std::string(34, 'x')};
}

const bool registered = Register({"peer", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
