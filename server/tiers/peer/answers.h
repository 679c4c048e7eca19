// Checks what a peer answers, and takes it apart. It knows no gRPC.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/tiers/peer/wire.h"
#include "server/tiers/tier.h"

namespace kvloft {

// For each chunk that was asked about, nothing if the peer lacks it.
using FindResult = std::vector<std::optional<Origin>>;

absl::StatusOr<FindResult> ReadFindings(size_t asked, absl::Span<const uint32_t> found,
                                        absl::string_view origins);

struct PeerRead {
  WantedChunk chunk;
  std::vector<Bytes> pages;
  Tier::ReadDone done;
};

// Puts the data of one Read call into its chunks' pages, and answers each chunk once it is whole
// and has passed its checksum. One thread at a time may call it.
class IncomingChunks {
 public:
  explicit IncomingChunks(std::vector<PeerRead> reads) : reads_(std::move(reads)) {}

  // Takes the fields of the next message. After an error, only End may be called.
  absl::Status Add(absl::Span<const uint32_t> found, absl::string_view labels,
                   absl::string_view data);
  // An error unless every chunk has been answered.
  absl::Status CheckWhole() const;
  // Answers the remaining chunks with `failure`.
  void End(const absl::Status& failure);

 private:
  absl::Status Fill(absl::string_view data);
  void SkipAbsent();

  std::vector<PeerRead> reads_;
  // From the first message on, one for each read.
  std::vector<std::optional<SentLabel>> labels_;
  size_t next_ = 0;            // The first read that is not answered.
  uint64_t filled_bytes_ = 0;  // Of that read.
};

}  // namespace kvloft
