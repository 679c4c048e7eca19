#include "server/rpc/limits/buffer_budget.h"

#include <algorithm>
#include <utility>

#include "common/size.h"
#include "common/status.h"

namespace kvloft {
namespace {

// A buffer is sent in messages of up to 1 MiB, and gRPC makes a copy of each.
uint64_t BytesWithMessageCopies(uint64_t size_bytes) {
  return size_bytes + 2 * std::min(size_bytes, kMiB);
}

}  // namespace

void BufferBudget::Deleter::operator()(const std::byte* data) {
  delete[] data;
  share = nullptr;
  memory = nullptr;
  budget->waiting_.Wake();
}

BufferBudget::BufferBudget(uint64_t limit_bytes)
    : limit_bytes_(limit_bytes),
      shares_(limit_bytes_, "bytes in the buffers of streams", "try again") {}

absl::StatusOr<BufferBudget::Buffer> BufferBudget::Take(absl::string_view tenant,
                                                        uint64_t size_bytes,
                                                        absl::FunctionRef<bool()> stop_waiting) {
  if (BytesWithMessageCopies(size_bytes) > memory_.largest_buffer_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the call needs ", FormatSize(BytesWithMessageCopies(size_bytes)),
                     " of buffers, and the daemon's memory limit leaves ",
                     FormatSize(memory_.largest_buffer_bytes()),
                     " for them; use smaller chunks or shared memory, raise that limit or lower "
                     "its pool's size"));
  }
  return waiting_.Until([&] { return TryTake(tenant, size_bytes); }, stop_waiting);
}

absl::StatusOr<BufferBudget::Buffer> BufferBudget::TryTake(absl::string_view tenant,
                                                           uint64_t size_bytes) {
  const uint64_t limit_bytes = std::min(limit_bytes_, memory_.limit_bytes() / 2);
  shares_.SetLimit(limit_bytes);
  // A buffer counts as at most half of the limit. Otherwise, under a small limit, no tenant's share
  // would ever hold a large chunk.
  KVLOFT_ASSIGN_OR_RETURN(FairLimiter::Permit share,
                          shares_.Take(tenant, std::min(size_bytes, limit_bytes / 2)));
  MemoryBudget::Claim memory = memory_.TakeForBuffer(BytesWithMessageCopies(size_bytes));
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the ", FormatSize(memory_.largest_buffer_bytes()),
                     " that the daemon's memory limit leaves for buffers are in use; try again"));
  }
  return Buffer(new std::byte[size_bytes], {this, std::move(share), std::move(memory)});
}

}  // namespace kvloft
