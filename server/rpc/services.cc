#include "server/rpc/services.h"

#include <grpc/grpc.h>

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "common/status.h"
#include "server/rpc/messages.h"

namespace kvloft {
namespace {

using OpenCall = UnaryCall<v1::OpenNamespaceRequest, v1::OpenNamespaceResponse>;
using RegisterCall = UnaryCall<v1::RegisterMemoryRequest, v1::RegisterMemoryResponse>;
using UnregisterCall = UnaryCall<v1::UnregisterMemoryRequest, v1::UnregisterMemoryResponse>;
using LookupCall = UnaryCall<v1::LookupRequest, v1::LookupResponse>;
using LoadCall = UnaryCall<v1::LoadRequest, v1::LoadResponse>;
using ReleaseCall = UnaryCall<v1::ReleaseRequest, v1::ReleaseResponse>;
using StoreCall = UnaryCall<v1::StoreRequest, v1::StoreResponse>;
using StatusCall = UnaryCall<v1::StatusRequest, v1::StatusResponse>;

// The attachment lasts as long as this does, which is until gRPC reports the end of the stream.
struct AttachCall {
  AttachCall(CallQueue& queue, Cache& cache) : hold(queue), cache(cache), writer(&context) {}
  ~AttachCall() {
    if (attachment) cache.Detach(*attachment);
  }

  const CallQueue::Hold hold;
  Cache& cache;
  grpc::ServerContext context;
  v1::AttachRequest request;
  grpc::ServerAsyncWriter<v1::AttachResponse> writer;
  std::optional<AttachmentId> attachment;
};

void BeginAttachment(const std::shared_ptr<AttachCall>& call, BootId boot_id) {
  void* tag = CallQueue::Tag([call](bool) {});
  const absl::StatusOr<AttachmentId> attachment = call->cache.Attach(ReadEngine(call->request));
  if (!attachment.ok()) return call->writer.Finish(ToGrpc(attachment.status()), tag);
  call->attachment = *attachment;
  v1::AttachResponse response;
  response.set_attachment(std::string(attachment->view()));
  response.set_boot_id(std::string(boot_id.view()));
  call->writer.Write(response, tag);
}

absl::Duration UntilDeadline(const grpc::ServerContext& context) {
  const std::chrono::system_clock::time_point deadline = context.deadline();
  if (deadline == std::chrono::system_clock::time_point::max()) return absl::InfiniteDuration();
  return absl::FromChrono(deadline - std::chrono::system_clock::now());
}

// Only for a call that is served on one of gRPC's threads.
absl::Duration UntilDeadlineOrCancel(const grpc::ServerContext& context) {
  return context.IsCancelled() ? absl::ZeroDuration() : UntilDeadline(context);
}

template <typename Response>
absl::StatusOr<Response> TransferResponse(const absl::StatusOr<TransferResult>& result) {
  if (!result.ok()) return result.status();
  Response response;
  response.set_count(result->count);
  response.set_reason(result->reason);
  return response;
}

absl::StatusOr<v1::OpenNamespaceResponse> Answer(Cache& cache,
                                                 const v1::OpenNamespaceRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(const NamespaceId id, cache.OpenNamespace(ReadNamespace(request)));
  v1::OpenNamespaceResponse response;
  response.set_namespace_id(std::string(id.view()));
  return response;
}

absl::StatusOr<v1::LookupResponse> Answer(Cache& cache, const v1::LookupRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(const LookupParams params, ReadLookup(request));
  KVLOFT_ASSIGN_OR_RETURN(const LookupResult hit, cache.Lookup(params));
  v1::LookupResponse response;
  response.set_count(hit.count);
  response.set_reach(hit.reach);
  if (hit.lease) response.set_lease(std::string(hit.lease->view()));
  return response;
}

absl::StatusOr<v1::ReleaseResponse> Answer(Cache& cache, const v1::ReleaseRequest& request) {
  // A miss has an empty lease, and a client need not tell it from a hit to release it.
  if (!request.lease().empty()) {
    KVLOFT_ASSIGN_OR_RETURN(const LeaseId lease, ReadLeaseId(request.lease()));
    cache.Release(lease);
  }
  return v1::ReleaseResponse();
}

// Answers when its last owner lets go.
struct Unregistration {
  ~Unregistration() {
    if (status.ok()) {
      call->Finish(v1::UnregisterMemoryResponse());
    } else {
      call->Finish(status);
    }
  }

  UnregisterCall::Ptr call;
  absl::Status status;
};

void StartUnregistration(Cache& cache, const UnregisterCall::Ptr& call) {
  const absl::StatusOr<AttachmentId> attachment = ReadAttachmentId(call->request().attachment());
  if (!attachment.ok()) return call->Finish(attachment.status());
  const auto answer = std::make_shared<Unregistration>();
  answer->call = call;
  answer->status = cache.UnregisterMemory(*attachment, MemoryId{call->request().memory()}, answer);
}

void StartLoad(Cache& cache, const LoadCall::Ptr& call) {
  absl::StatusOr<LoadParams> params = ReadLoad(call->request(), UntilDeadline(call->context()));
  if (!params.ok()) return call->Finish(params.status());
  cache.Load(*std::move(params), [call](const absl::StatusOr<TransferResult>& result) {
    call->Finish(TransferResponse<v1::LoadResponse>(result));
  });
}

void StartStore(Cache& cache, const StoreCall::Ptr& call) {
  absl::StatusOr<StoreParams> params = ReadStore(call->request());
  if (!params.ok()) return call->Finish(params.status());
  cache.Store(*std::move(params), [call](const absl::StatusOr<TransferResult>& result) {
    absl::StatusOr<v1::StoreResponse> response = TransferResponse<v1::StoreResponse>(result);
    if (response.ok()) {
      response->set_awaits_part(result->awaits_part);
      response->mutable_wanted()->Add(result->wanted.begin(), result->wanted.end());
    }
    call->Finish(response);
  });
}

void StartRegistration(const Registrar& registrar, BoundedWorkers& workers,
                       const RegisterCall::Ptr& call) {
  // "unix:" or "unix-abstract:", as the kernel reports it.
  if (!absl::StartsWith(call->context().peer(), "unix")) {
    return call->Finish(absl::PermissionDeniedError(
        "memory can be registered only over a Unix socket; connect to the daemon's unix:// "
        "address, or use Put and Get"));
  }
  workers.Post([&registrar, call](const absl::Status& admitted) {
    if (!admitted.ok()) return call->Finish(admitted);
    const absl::StatusOr<MemoryId> memory = registrar.Register(call->request(), {});
    if (!memory.ok()) return call->Finish(memory.status());
    v1::RegisterMemoryResponse response;
    response.set_memory(static_cast<uint64_t>(*memory));
    call->Finish(response);
  });
}

}  // namespace

void CacheService::ServeOn(CallQueue& queue) {
  const auto answer = [this](const auto& call) { call->Finish(Answer(cache_, call->request())); };
  ServeAttach(queue);
  OpenCall::Serve(queue, this, &CacheService::RequestOpenNamespace, answer);
  UnregisterCall::Serve(queue, this, &CacheService::RequestUnregisterMemory,
                        [this](const auto& call) { StartUnregistration(cache_, call); });
  LookupCall::Serve(queue, this, &CacheService::RequestLookup, answer);
  ReleaseCall::Serve(queue, this, &CacheService::RequestRelease, answer);
  LoadCall::Serve(queue, this, &CacheService::RequestLoad,
                  [this](const auto& call) { StartLoad(cache_, call); });
  StoreCall::Serve(queue, this, &CacheService::RequestStore,
                   [this](const auto& call) { StartStore(cache_, call); });
  RegisterCall::Serve(queue, this, &CacheService::RequestRegisterMemory, [this](const auto& call) {
    StartRegistration(registrar_, registrations_, call);
  });
}

void CacheService::ServeAttach(CallQueue& queue) {
  const auto call = std::make_shared<AttachCall>(queue, cache_);
  CallQueue::Completion* ended = CallQueue::Tag([call](bool) {});
  call->context.AsyncNotifyWhenDone(ended);
  RequestAttach(&call->context, &call->request, &call->writer, queue.get(), queue.get(),
                CallQueue::Tag([this, &queue, call, ended](bool ok) {
                  if (!ok) {
                    delete ended;  // gRPC reports no end for a call that never began.
                    return;
                  }
                  ServeAttach(queue);
                  BeginAttachment(call, boot_id_);
                }));
}

grpc::Status CacheService::Put(grpc::ServerContext* context,
                               grpc::ServerReader<v1::PutRequest>* reader,
                               v1::PutResponse* response) {
  const auto read = [&](v1::PutRequest& message) {
    return UnlessStalled(*context, [&] { return reader->Read(&message); });
  };
  const absl::StatusOr<v1::PutResponse> result = TransferResponse<v1::PutResponse>(
      inline_.Put(read, [&] { return UntilDeadlineOrCancel(*context); }));
  if (result.ok()) *response = *result;
  return ToGrpc(result.status());
}

grpc::Status CacheService::Get(grpc::ServerContext* context, const v1::GetRequest* request,
                               grpc::ServerWriter<v1::GetResponse>* writer) {
  const auto write = [&](const v1::GetResponse& message) {
    return UnlessStalled(*context, [&] { return writer->Write(message); });
  };
  return ToGrpc(inline_.Get(*request, write, [&] { return UntilDeadlineOrCancel(*context); }));
}

bool CacheService::UnlessStalled(grpc::ServerContext& context, absl::FunctionRef<bool()> step) {
  return stalls_.Run(step, [&] {
    const std::string message =
        absl::StrCat("no message moved for ", absl::FormatDuration(StallWatch::kLimit),
                     "; send or read the stream without such pauses");
    grpc_call_cancel_with_status(context.c_call(), GRPC_STATUS_DEADLINE_EXCEEDED, message.c_str(),
                                 nullptr);
  });
}

void AdminService::ServeOn(CallQueue& queue) {
  events_.ServeOn(queue, *this);
  StatusCall::Serve(queue, this, &AdminService::RequestStatus, [this](const auto& call) {
    status_workers_.Post([this, call](const absl::Status& admitted) {
      if (!admitted.ok()) return call->Finish(admitted);
      v1::StatusResponse response;
      response.set_json(status_json_());
      call->Finish(response);
    });
  });
}

grpc::Status AdminService::Drain(grpc::ServerContext* context, const v1::DrainRequest* /*request*/,
                                 v1::DrainResponse* /*response*/) {
  if (cache_.Drain([context] { return context->IsCancelled(); })) return grpc::Status::OK;
  return {grpc::StatusCode::UNAVAILABLE, "the call ended before the tiers had caught up"};
}

}  // namespace kvloft
