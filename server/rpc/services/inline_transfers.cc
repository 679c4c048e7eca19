#include "server/rpc/services/inline_transfers.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/keys.h"
#include "common/memory_budget.h"
#include "common/size.h"
#include "common/status.h"
#include "server/cache/model/namespaces.h"
#include "server/rpc/messages.h"

namespace kvloft {
namespace {

constexpr uint64_t kMessageBytes = kMiB;
constexpr uint64_t kBatchBytes = 4 * kMiB;
// The memory for one Put's message, before and after parsing, with a margin for a client that sends
// larger messages than ours.
constexpr uint64_t kReaderBytes = 3 * kMessageBytes;
// With two of the largest chunks in the budget, 32 ordinary calls still fit.
constexpr uint64_t kBudgetBytes = 640 * kMiB;
// The longest wait for a read permit, a buffer or a batch, however late the call's deadline is.
constexpr absl::Duration kLongestWait = absl::Seconds(30);

uint64_t BatchChunks(uint64_t chunk_bytes, uint64_t chunks_left) {
  const uint64_t batch_bytes = std::min(kBatchBytes, MemoryBudget::OfProcess().limit_bytes() / 32);
  return std::min(std::max<uint64_t>(batch_bytes / chunk_bytes, 1), chunks_left);
}

// Returns a predicate that becomes true when a wait that begins now must end.
auto AbortCondition(InlineTransfers::TimeLeft time_left) {
  const absl::Time deadline =
      SteadyClock().Now() + std::min(LoadTimeout(time_left()), kLongestWait);
  return [=] { return SteadyClock().Now() > deadline || time_left() <= absl::ZeroDuration(); };
}

template <typename Result = TransferResult, typename Start>
absl::StatusOr<Result> Await(Start start) {
  std::promise<absl::StatusOr<Result>> promise;
  std::future<absl::StatusOr<Result>> future = promise.get_future();
  start([promise = std::move(promise)](absl::StatusOr<Result> result) mutable {
    promise.set_value(std::move(result));
  });
  return future.get();
}

// The fields of a Put's first message.
struct PutHeader {
  std::string tenant;
  NamespaceId namespace_id;
  std::vector<Key> keys;
  uint32_t start = 0;
  absl::Duration keep;
  uint64_t chunk_bytes = 0;
  Generation generation;
};

absl::StatusOr<PutHeader> ReadPutHeader(Cache& cache, const std::string& tenant,
                                        const v1::PutRequest& first) {
  PutHeader chain{
      .tenant = tenant, .start = first.start(), .keep = absl::Seconds(first.keep_seconds())};
  KVLOFT_ASSIGN_OR_RETURN(chain.namespace_id, ReadNamespaceId(first.namespace_id()));
  KVLOFT_ASSIGN_OR_RETURN(chain.keys, UnpackKeys(first.keys()));
  KVLOFT_ASSIGN_OR_RETURN(chain.chunk_bytes, cache.InlineChunkBytes(chain.namespace_id, tenant));
  KVLOFT_ASSIGN_OR_RETURN(chain.generation, cache.InlineGeneration(chain.namespace_id, tenant));
  KVLOFT_RETURN_IF_ERROR(CheckKeys(chain.keys, chain.start));
  return chain;
}

// Cuts the data of one Put into batches and stores them. A full batch is stored only once more data
// arrives or the stream ends properly, so that a short Put of the wrong length stores nothing.
class Upload {
 public:
  Upload(Cache& cache, BufferBudget& budget, InlineTransfers::TimeLeft time_left, PutHeader chain)
      : cache_(cache),
        budget_(budget),
        time_left_(time_left),
        chain_(std::move(chain)),
        chunks_(chain_.keys.size() - chain_.start),
        batch_bytes_(BatchChunks(chain_.chunk_bytes, chunks_) * chain_.chunk_bytes) {}

  absl::Status Add(const v1::PutRequest& message) {
    if ((!message.namespace_id().empty() && message.namespace_id() != chain_.namespace_id.view()) ||
        (!message.keys().empty() && message.keys() != PackKeys(chain_.keys)) ||
        (message.start() != 0 && message.start() != chain_.start)) {
      return InvalidArgument(
          "only the first message of a Put may name namespace_id, keys and start");
    }
    received_bytes_ += message.data().size();
    if (received_bytes_ > chunks_ * chain_.chunk_bytes) {
      return InvalidArgument("data runs past the keys: those from start on stand for ", chunks_,
                             " chunks of ", chain_.chunk_bytes, " bytes");
    }
    return Buffer(message.data());
  }

  absl::StatusOr<TransferResult> Finish() {
    if (received_bytes_ % chain_.chunk_bytes != 0) {
      return InvalidArgument("data ends inside a chunk: it is ", received_bytes_,
                             " bytes long, and each chunk takes exactly ", chain_.chunk_bytes);
    }
    // Store even if there is no data, because that marks the chain as recently used.
    KVLOFT_RETURN_IF_ERROR(StoreBatch());
    return result_;
  }

 private:
  absl::Status Buffer(absl::string_view data) {
    while (!data.empty()) {
      if (filled_bytes_ == batch_bytes_) {
        KVLOFT_RETURN_IF_ERROR(StoreBatch());
        continue;
      }
      if (buffer_ == nullptr) {
        KVLOFT_ASSIGN_OR_RETURN(
            buffer_, budget_.Take(chain_.tenant, batch_bytes_, AbortCondition(time_left_)));
      }
      const size_t size_bytes = std::min(data.size(), batch_bytes_ - filled_bytes_);
      std::memcpy(&buffer_[filled_bytes_], data.data(), size_bytes);
      filled_bytes_ += size_bytes;
      data.remove_prefix(size_bytes);
    }
    return absl::OkStatus();
  }

  absl::Status StoreBatch() {
    const Bytes batch(buffer_.get(), std::exchange(filled_bytes_, 0));
    KVLOFT_ASSIGN_OR_RETURN(
        TransferResult stored, Await([&](TransferDone done) {
          cache_.StoreInline(chain_.namespace_id, chain_.keys, chain_.start + offered_chunks_,
                             batch, std::move(done), chain_.tenant, chain_.keep, chain_.generation);
        }));
    // Batches that follow a partly stored one are still offered to the cache, so that every chunk
    // is either stored or counted as dropped. Only the leading run counts in the result.
    if (result_.count == offered_chunks_) {
      result_ = {result_.count + stored.count, std::move(stored.reason)};
    }
    offered_chunks_ += batch.size() / chain_.chunk_bytes;
    return absl::OkStatus();
  }

  Cache& cache_;
  BufferBudget& budget_;
  const InlineTransfers::TimeLeft time_left_;
  const PutHeader chain_;
  const uint64_t chunks_;  // The most chunks that the data may hold.
  const uint64_t batch_bytes_;
  BufferBudget::Buffer buffer_;
  uint64_t filled_bytes_ = 0;
  uint64_t received_bytes_ = 0;
  uint32_t offered_chunks_ = 0;
  TransferResult result_;
};

absl::Status Send(ConstBytes data, InlineTransfers::Write write) {
  v1::GetResponse message;
  for (size_t at = 0; at < data.size(); at += kMessageBytes) {
    const ConstBytes part = data.subspan(at, kMessageBytes);
    message.mutable_data()->assign(reinterpret_cast<const char*>(part.data()), part.size());
    if (!write(message)) return absl::CancelledError("the client has left");
  }
  return absl::OkStatus();
}

}  // namespace

InlineTransfers::InlineTransfers(Cache& cache, uint64_t message_limit_bytes)
    : cache_(cache),
      buffers_(kBudgetBytes),
      readers_(std::max<uint64_t>(message_limit_bytes / kReaderBytes, 1),
               "Puts at once, which the daemon's memory limit sets,", "try again") {}

absl::StatusOr<TransferResult> InlineTransfers::Put(const std::string& tenant, Read read,
                                                    TimeLeft time_left) {
  const absl::Cleanup wake_the_next = [this] { waiting_to_read_.Wake(); };
  KVLOFT_ASSIGN_OR_RETURN(
      const FairLimiter::Permit permit,
      waiting_to_read_.Until([&] { return readers_.Take(tenant); }, AbortCondition(time_left)));
  v1::PutRequest message;
  if (!read(message)) return InvalidArgument("the Put has no message; the first names the chain");
  KVLOFT_ASSIGN_OR_RETURN(PutHeader chain, ReadPutHeader(cache_, tenant, message));
  Upload upload(cache_, buffers_, time_left, std::move(chain));
  do {
    KVLOFT_RETURN_IF_ERROR(upload.Add(message));
  } while (read(message));
  if (time_left() <= absl::ZeroDuration()) return absl::CancelledError("the client has left");
  return upload.Finish();
}

absl::Status InlineTransfers::Get(const std::string& tenant, const v1::GetRequest& request,
                                  Write write, TimeLeft time_left) {
  LookupParams params{.start = request.start(), .tenant = tenant};
  KVLOFT_ASSIGN_OR_RETURN(params.namespace_id, ReadNamespaceId(request.namespace_id()));
  KVLOFT_ASSIGN_OR_RETURN(params.keys, UnpackKeys(request.keys()));
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t chunk_bytes,
                          cache_.InlineChunkBytes(params.namespace_id, tenant));
  KVLOFT_ASSIGN_OR_RETURN(const LookupResult hit, Await<LookupResult>([&](LookupDone done) {
                            cache_.Lookup(params, std::move(done));
                          }));
  if (!hit.lease) return absl::OkStatus();
  const absl::Cleanup release = [&] { cache_.Release(*hit.lease, tenant); };

  const uint64_t batch_chunks = BatchChunks(chunk_bytes, hit.count - request.start());
  KVLOFT_ASSIGN_OR_RETURN(
      const BufferBudget::Buffer buffer,
      buffers_.Take(tenant, batch_chunks * chunk_bytes, AbortCondition(time_left)));
  for (uint32_t position = request.start(); position < hit.count; position += batch_chunks) {
    const uint64_t chunks = BatchChunks(chunk_bytes, hit.count - position);
    const Bytes batch(buffer.get(), chunks * chunk_bytes);
    const absl::Duration timeout = std::min(LoadTimeout(time_left()), kLongestWait);
    KVLOFT_ASSIGN_OR_RETURN(const TransferResult loaded, Await([&](TransferDone done) {
                              cache_.LoadInline(*hit.lease, position, batch, timeout,
                                                std::move(done), tenant);
                            }));
    KVLOFT_RETURN_IF_ERROR(Send(batch.first(loaded.count * chunk_bytes), write));
    if (loaded.count < chunks) break;
  }
  return absl::OkStatus();
}

}  // namespace kvloft
