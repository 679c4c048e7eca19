// A load or a store that is under way. Any thread may call it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvloft::client {

namespace internal {
struct TransferHandle;
}

class [[nodiscard]] Transfer {
 public:
  Transfer(Transfer&&) noexcept;
  Transfer& operator=(Transfer&&) noexcept;
  // Cancels, and waits as Wait does.
  ~Transfer();

  // How many chunks, from the first, were delivered or are now held. Whatever it returns, the
  // blocks are the caller's again, unless the error IsStillClaimed.
  absl::StatusOr<uint32_t> Wait();
  // Whether Wait would return at once.
  bool Done();
  // Never waits. Wait then returns Cancelled, unless the transfer had ended or IsStillClaimed.
  void Cancel();
  // Once it is done: why the count falls short, or empty.
  std::string reason() const;
  // Once a store that names an engine cache is done: what each chunk's offer must bring. There are
  // none if the daemon did not know that cache, and then no offer is due.
  std::vector<std::string> origins() const;

  // Whether the daemon can no longer touch the blocks. A zero timeout only asks.
  bool WaitUntilBlocksFree(absl::Duration timeout);

 private:
  friend class Cache;
  friend class Hit;
  explicit Transfer(std::unique_ptr<internal::TransferHandle> handle);

  std::unique_ptr<internal::TransferHandle> handle_;
};

// Whether this is the error of a load that a frozen daemon has claimed. The daemon may still write
// into the blocks, so keep them out of use, and keep the Transfer, until WaitUntilBlocksFree.
bool IsStillClaimed(const absl::Status& status);

}  // namespace kvloft::client
