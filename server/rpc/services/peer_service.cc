#include "server/rpc/services/peer_service.h"

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/escaping.h"
#include "common/mutex.h"
#include "common/status.h"

namespace kvloft {
namespace {

using GreetCall = UnaryCall<v1::GreetRequest, v1::GreetResponse>;
using FindCall = UnaryCall<v1::FindRequest, v1::FindResponse>;

constexpr size_t kMaxHostBytes = 256;

// One tenant's share of this budget holds one chunk of the largest size.
constexpr uint64_t kPeerReadBudgetBytes = 640 * kMiB;

absl::StatusOr<v1::FindResponse> FindChunks(Cache& cache, const FindCall& call) {
  KVLOFT_RETURN_IF_ERROR(RequirePeer(call.caller()));
  const auto ids = UnpackRecords<ChunkId>(call.request().chunk_ids(), kMaxFindChunks);
  if (!ids) return InvalidArgument("chunk_ids must be up to ", kMaxFindChunks, " whole ids");
  v1::FindResponse response;
  for (uint32_t index = 0; index < ids->size(); ++index) {
    if (const std::optional<Origin> origin = cache.FindForPeer((*ids)[index])) {
      response.add_found(index);
      AppendRecord(*origin, *response.mutable_origins());
    }
  }
  return response;
}

uint64_t PaddedBytes(const WantedChunk& chunk) { return PagesFor(chunk.size_bytes) * kPageBytes; }

// The chunks of one Read. They share one buffer, in which each starts on a page boundary.
class Batch : public std::enable_shared_from_this<Batch> {
 public:
  using ShouldAbort = absl::FunctionRef<bool()>;

  static absl::StatusOr<std::shared_ptr<Batch>> Of(const v1::ReadRequest& request,
                                                   const std::string& tenant,
                                                   std::shared_ptr<BufferBudget> budget,
                                                   ShouldAbort should_abort) {
    auto chunks = UnpackRecords<WantedChunk>(request.chunks(), kMaxReadChunks);
    if (!chunks) return InvalidArgument("chunks must be up to ", kMaxReadChunks, " whole records");
    uint64_t size_bytes = 0;
    for (const WantedChunk& chunk : *chunks) {
      size_bytes += PaddedBytes(chunk);
      if (chunk.size_bytes < kMinChunkBytes ||
          size_bytes > (chunks->size() == 1 ? kMaxChunkBytes : kMaxReadBytes)) {
        return InvalidArgument("ask for one chunk, or for up to ", FormatSize(kMaxReadBytes));
      }
    }
    auto batch = std::make_shared<Batch>();
    batch->chunks_ = *std::move(chunks);
    batch->budget_ = std::move(budget);
    KVLOFT_ASSIGN_OR_RETURN(batch->buffer_,
                            batch->budget_->Take(tenant, size_bytes + kPageBytes, should_abort));
    return batch;
  }

  // Reads the chunks from the cache. The entry of a chunk that could not be read is empty.
  absl::StatusOr<std::vector<std::optional<ReadResult>>> Fill(Cache& cache,
                                                              ShouldAbort should_abort) {
    {
      MutexLock lock(mutex_);
      results_.resize(chunks_.size());
    }
    std::byte* pages = FirstPage();
    for (size_t i = 0; i < chunks_.size(); pages += PaddedBytes(chunks_[i++])) {
      cache.ServePeerRead({chunks_[i].id, chunks_[i].size_bytes}, {pages, PaddedBytes(chunks_[i])},
                          PagesOwner(shared_from_this()),
                          [this, i](const absl::StatusOr<ReadResult>& result) {
                            MutexLock lock(mutex_);
                            if (result.ok()) results_[i] = *result;
                            if (++answered_ == chunks_.size()) filled_.Signal();
                          });
    }
    while (!should_abort()) {
      MutexLock lock(mutex_);
      if (answered_ < chunks_.size()) filled_.WaitFor(mutex_, Cache::kTickInterval);
      if (answered_ == chunks_.size()) return results_;
    }
    return absl::CancelledError("the peer has left");
  }

  bool Send(absl::Span<const std::optional<ReadResult>> results,
            absl::FunctionRef<bool(const v1::ReadResponse&)> write) const {
    v1::ReadResponse message;
    for (uint32_t i = 0; i < results.size(); ++i) {
      if (!results[i]) continue;
      message.add_found(i);
      AppendRecord(SentReadResult{results[i]->checksum, results[i]->origin},
                   *message.mutable_labels());
    }
    const auto* pages = reinterpret_cast<const char*>(FirstPage());
    for (size_t i = 0; i < chunks_.size(); pages += PaddedBytes(chunks_[i++])) {
      for (absl::string_view left(pages, results[i] ? chunks_[i].size_bytes : 0); !left.empty();) {
        if (message.data().size() == kMaxPieceBytes) {
          if (!write(message)) return false;
          message.Clear();
        }
        const absl::string_view piece = left.substr(0, kMaxPieceBytes - message.data().size());
        message.mutable_data()->append(piece.data(), piece.size());
        left.remove_prefix(piece.size());
      }
    }
    return write(message);
  }

 private:
  std::byte* FirstPage() const {
    return buffer_.get() + -reinterpret_cast<uintptr_t>(buffer_.get()) % kPageBytes;
  }

  std::vector<WantedChunk> chunks_;
  std::shared_ptr<BufferBudget> budget_;
  BufferBudget::Buffer buffer_;
  Mutex mutex_;
  CondVar filled_;
  std::vector<std::optional<ReadResult>> results_ ABSL_GUARDED_BY(mutex_);
  size_t answered_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

PeerService::PeerService(Cache& cache, CallLimiter& call_limiter)
    : cache_(cache),
      call_limiter_(call_limiter),
      buffers_(std::make_shared<BufferBudget>(kPeerReadBudgetBytes)) {}

void PeerService::ServeOn(CallQueue& queue) {
  FindCall::Serve(queue, this, &PeerService::RequestFind,
                  [this](const auto& call) { call->Finish(FindChunks(cache_, *call)); });
  GreetCall::Serve(queue, this, &PeerService::RequestGreet, [this](const auto& call) {
    if (const absl::Status right = RequirePeer(call->caller()); !right.ok()) {
      return call->Finish(right);
    }
    heartbeat_thread_.Post(call->caller().tenant, [this, call](const absl::Status& admitted) {
      call->Finish(admitted.ok() ? Answer(call->request()) : admitted);
    });
  });
}

absl::StatusOr<v1::GreetResponse> PeerService::Answer(const v1::GreetRequest& request) {
  // A daemon may find its own address in its list of peers. It must not record itself as a peer.
  if (request.daemon_id() == ThisDaemon().view()) return WriteAnswer(groups_, request);
  KVLOFT_ASSIGN_OR_RETURN(const PeerPurges told, ParseHeartbeat(request));
  const std::string peer = request.host().empty()
                               ? "that called, of the first release"
                               : "on " + absl::CEscape(request.host().substr(0, kMaxHostBytes));
  if (auto places = cache_.MergePeerPurges(told, peer); places != places_) {
    places_ = std::move(places);
    groups_ = SentGroups(*places_);
  }
  return WriteAnswer(groups_, request);
}

grpc::Status PeerService::Read(grpc::ServerContext* context, const v1::ReadRequest* request,
                               grpc::ServerWriter<v1::ReadResponse>* writer) {
  return ToGrpc(ServePeerRead(*context, *request, *writer));
}

absl::Status PeerService::ServePeerRead(grpc::ServerContext& context,
                                        const v1::ReadRequest& request,
                                        grpc::ServerWriter<v1::ReadResponse>& writer) {
  KVLOFT_ASSIGN_OR_RETURN(const CallLimiter::Stream stream, call_limiter_.AdmitStream(context));
  KVLOFT_RETURN_IF_ERROR(RequirePeer(stream.caller));
  const auto left = [&context] { return context.IsCancelled(); };
  KVLOFT_ASSIGN_OR_RETURN(const auto batch,
                          Batch::Of(request, stream.caller.tenant, buffers_, left));
  KVLOFT_ASSIGN_OR_RETURN(const auto results, batch->Fill(cache_, left));
  const bool sent = batch->Send(results, [&](const v1::ReadResponse& message) {
    absl::Duration stall_budget = StallWatch::kLimit;
    return stalls_.Run(
        stall_budget, [&] { return writer.Write(message); }, [&] { context.TryCancel(); });
  });
  return sent ? absl::OkStatus() : absl::CancelledError("the peer has left");
}

}  // namespace kvloft
