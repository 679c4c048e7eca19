// Turns the chunks that are written to a shared tier into packs.
//
// A pack is announced before it is written. Its writer then reads every other announcement, deletes
// what must go for all of them to fit, and only then writes. Of two writers, the later to announce
// sees the earlier, so together they keep within the size, and a crash leaves nothing unaccounted.
//
// Any thread may call Write. The rest are the steps of that, for one thread to call in turn.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "server/tiers/shared/context.h"

namespace kvloft {

class PackWriter {
 public:
  explicit PackWriter(SharedTierContext& context) : context_(context) {}

  // As Tier::Write. It is done when every daemon's next poll will find the chunk.
  void Write(const ChunkInfo& chunk, uint64_t checksum, std::vector<Bytes> pages,
             Tier::WriteDone done);

  // Tells the catalog of the packs that have been written.
  void Settle();
  // Forms packs of waiting chunks, and has the catalog reserve room. False if there are none.
  bool Reserve();
  // After the catalog's news has been published, or has failed to be.
  void Answer(const absl::Status& published);
  // After room has been made for the reserved packs, or has failed to be.
  void Start(const absl::Status& room);
  // Fails the chunks that are in no pack yet.
  void FailWaiting(const absl::Status& why);

  // How the last pack went.
  const absl::Status& status() const { return status_; }

 private:
  struct Waiting {
    ChunkInfo chunk;
    uint64_t checksum;
    std::vector<Bytes> pages;
    Tier::WriteDone done;
    bool restated = false;  // Its origin is under the tier's ledger, and no longer the pool's.
  };
  struct Draft {
    std::shared_ptr<PackContents> contents = std::make_shared<PackContents>();
    std::vector<Waiting> chunks;
    absl::Status status;
  };

  void WaitForALull();
  std::optional<Waiting> Next();
  void PutBack(std::vector<Waiting> chunks);
  bool AnswerAtOnce(Waiting& waiting, uint64_t share_bytes);
  Draft FormPack(const RetentionRules& rules, uint64_t tier_bytes);
  void Cancel(Draft& draft, bool published);
  absl::Status Put(const Draft& draft);
  void Finish(Draft& draft, const absl::Status& status);

  SharedTierContext& context_;
  std::vector<Draft> reserved_;
  std::vector<Draft> settled_;
  uint64_t unsettled_bytes_ = 0;
  absl::Status status_;

  Mutex mutex_;
  std::deque<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Draft> written_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
