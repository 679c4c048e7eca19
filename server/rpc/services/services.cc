#include "server/rpc/services/services.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/keys.h"
#include "common/size.h"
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
using PinCall = UnaryCall<v1::PinChunksRequest, v1::PinChunksResponse>;
using UnpinCall = UnaryCall<v1::UnpinChunksRequest, v1::UnpinChunksResponse>;
using AuditsCall = UnaryCall<v1::ReportAuditsRequest, v1::ReportAuditsResponse>;
using EngineCacheCall = UnaryCall<v1::ReportEngineCacheRequest, v1::ReportEngineCacheResponse>;
using StatusCall = UnaryCall<v1::StatusRequest, v1::StatusResponse>;

// A Put's stall budget is reset each time this much data has arrived.
constexpr uint64_t kPutProgressBytes = 64 * kKiB;

// An Attach call owns its attachment. The call is destroyed, and the attachment released, when gRPC
// reports the end of the stream.
struct AttachCall {
  AttachCall(CallQueue& queue, Cache& cache) : guard(queue), cache(cache), writer(&context) {}
  ~AttachCall() {
    if (attachment) cache.Detach(*attachment);
  }

  const CallQueue::CallGuard guard;
  Cache& cache;
  grpc::ServerContext context;
  v1::AttachRequest request;
  grpc::ServerAsyncWriter<v1::AttachResponse> writer;
  std::optional<AttachmentId> attachment;
};

absl::StatusOr<AttachmentId> Attach(AttachCall& call, const CallLimiter& call_limiter) {
  // The call lasts as long as the engine, so free its message, which may be large.
  EngineInfo engine = ReadEngine(std::exchange(call.request, v1::AttachRequest()));
  KVLOFT_ASSIGN_OR_RETURN(const Caller caller, call_limiter.Identify(call.context));
  engine.tenant = caller.tenant;
  return call.cache.Attach(std::move(engine));
}

void BeginAttachment(const std::shared_ptr<AttachCall>& call, const CallLimiter& call_limiter,
                     BootId boot_id) {
  void* tag = CallQueue::Tag([call](bool) {});
  const absl::StatusOr<AttachmentId> attachment = Attach(*call, call_limiter);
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

// Use it only for a synchronous call, which is served on one of gRPC's own threads.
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

absl::StatusOr<v1::OpenNamespaceResponse> Answer(Cache& cache, const Caller& caller,
                                                 const v1::OpenNamespaceRequest& request) {
  NamespaceSpec spec = ReadNamespace(request);
  spec.tenant = caller.tenant;
  KVLOFT_ASSIGN_OR_RETURN(const NamespaceId id, cache.OpenNamespace(std::move(spec)));
  v1::OpenNamespaceResponse response;
  response.set_namespace_id(std::string(id.view()));
  return response;
}

absl::StatusOr<v1::ReleaseResponse> Answer(Cache& cache, const Caller& caller,
                                           const v1::ReleaseRequest& request) {
  // A miss has an empty lease. Accepting that lets a client release hits and misses alike.
  if (!request.lease().empty()) {
    KVLOFT_ASSIGN_OR_RETURN(const LeaseId lease, ReadLeaseId(request.lease()));
    cache.Release(lease, caller.tenant);
  }
  return v1::ReleaseResponse();
}

absl::StatusOr<v1::PinChunksResponse> Answer(Cache& cache, const Caller& caller,
                                             const v1::PinChunksRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(PinParams params, ReadPin(request));
  params.tenant = caller.tenant;
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t ticket, cache.PinChunks(params));
  v1::PinChunksResponse response;
  response.set_ticket(ticket);
  return response;
}

absl::StatusOr<v1::UnpinChunksResponse> Answer(Cache& cache, const Caller& caller,
                                               const v1::UnpinChunksRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(UnpinParams params, ReadUnpin(request));
  params.tenant = caller.tenant;
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<Key> dropped, cache.UnpinChunks(params));
  v1::UnpinChunksResponse response;
  response.set_dropped_keys(PackKeys(dropped));
  return response;
}

absl::StatusOr<v1::ReportAuditsResponse> Answer(Cache& cache, const Caller& caller,
                                                const v1::ReportAuditsRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(AuditReport report, ReadAudits(request));
  report.tenant = caller.tenant;
  KVLOFT_RETURN_IF_ERROR(cache.ReportAudits(report));
  return v1::ReportAuditsResponse();
}

absl::StatusOr<v1::ReportEngineCacheResponse> Answer(Cache& cache, const Caller& caller,
                                                     const v1::ReportEngineCacheRequest& request) {
  KVLOFT_ASSIGN_OR_RETURN(EngineCacheReport report, ReadEngineCache(request));
  report.tenant = caller.tenant;
  KVLOFT_ASSIGN_OR_RETURN(const std::vector<float> worth, cache.ReportEngineCache(report));
  v1::ReportEngineCacheResponse response;
  response.mutable_worth()->Add(worth.begin(), worth.end());
  return response;
}

void StartUnregistration(Cache& cache, const UnregisterCall::Ptr& call) {
  const absl::StatusOr<AttachmentId> attachment = ReadAttachmentId(call->request().attachment());
  if (!attachment.ok()) return call->Finish(attachment.status());
  const absl::Status status = cache.UnregisterMemory(
      *attachment, MemoryId{call->request().memory()},
      [call] { call->Finish(v1::UnregisterMemoryResponse()); }, call->caller().tenant);
  if (!status.ok()) call->Finish(status);
}

void StartLookup(Cache& cache, const LookupCall::Ptr& call) {
  absl::StatusOr<LookupParams> params = ReadLookup(call->request());
  if (!params.ok()) return call->Finish(params.status());
  params->tenant = call->caller().tenant;
  cache.Lookup(*std::move(params), [call](const absl::StatusOr<LookupResult>& hit) {
    if (!hit.ok()) return call->Finish(hit.status());
    v1::LookupResponse response;
    response.set_count(hit->count);
    response.set_reach(hit->reach);
    v1::Sources& sources = *response.mutable_sources();
    sources.set_memory(hit->sources.memory);
    sources.set_disk(hit->sources.disk);
    sources.set_shared(hit->sources.shared);
    sources.set_peer(hit->sources.peer);
    if (hit->lease) response.set_lease(std::string(hit->lease->view()));
    call->Finish(response);
  });
}

void StartLoad(Cache& cache, const LoadCall::Ptr& call) {
  absl::StatusOr<LoadParams> params = ReadLoad(call->request(), UntilDeadline(call->context()));
  if (!params.ok()) return call->Finish(params.status());
  params->transfer.tenant = call->caller().tenant;
  cache.Load(*std::move(params), [call](const absl::StatusOr<TransferResult>& result) {
    call->Finish(TransferResponse<v1::LoadResponse>(result));
  });
}

void StartStore(Cache& cache, const StoreCall::Ptr& call) {
  absl::StatusOr<StoreParams> params = ReadStore(call->request());
  if (!params.ok()) return call->Finish(params.status());
  params->transfer.tenant = call->caller().tenant;
  cache.Store(*std::move(params), [call](const absl::StatusOr<TransferResult>& result) {
    absl::StatusOr<v1::StoreResponse> response = TransferResponse<v1::StoreResponse>(result);
    if (response.ok()) {
      response->set_awaits_part(result->awaits_part);
      response->mutable_wanted()->Add(result->wanted.begin(), result->wanted.end());
      for (const std::string& origin : result->origins) response->add_origins(origin);
    }
    call->Finish(response);
  });
}

void StartRegistration(Registrar& registrar, FairThreadPool& workers,
                       const RegisterCall::Ptr& call) {
  if (!call->caller().local) {
    return call->Finish(absl::PermissionDeniedError(
        "memory can be registered only over a Unix socket; connect to the daemon's unix:// "
        "address, or use Put and Get"));
  }
  workers.Post(call->caller().tenant, [&registrar, call](const absl::Status& admitted) {
    if (!admitted.ok()) return call->Finish(admitted);
    const absl::StatusOr<v1::RegisterMemoryResponse> response =
        registrar.Register(call->caller().tenant, call->request(), {});
    if (!response.ok()) return call->Finish(response.status());
    call->Finish(*response);
  });
}

NameTag TagOrAny(Cache& cache, const std::string& name) {
  return name.empty() ? 0 : cache.TagForPurge(name);
}

// Blocks as Cache::Purge does. A caller without the admin right can purge only its own tenant.
absl::Status ServePurge(Cache& cache, const Caller& caller, const v1::PurgeRequest& request,
                        absl::AnyInvocable<bool()> should_abort) {
  const std::string& name = request.namespace_name();
  if (request.all() != (name.empty() && request.tenant().empty())) {
    return InvalidArgument("a purge names a namespace, a tenant or both, or else sets all");
  }
  const bool confined = !caller.admin && !request.all() && request.tenant().empty();
  const std::string& tenant = confined ? caller.tenant : request.tenant();
  if (tenant != caller.tenant) {
    KVLOFT_RETURN_IF_ERROR(RequireAdmin(caller, "purge the chunks of other tenants"));
  }
  absl::Status status =
      cache.Purge({TagOrAny(cache, tenant), TagOrAny(cache, name)}, std::move(should_abort),
                  absl::StrCat("tenant '", caller.tenant, "'"));
  if (caller.admin || !absl::IsAborted(status)) return status;
  // A tier's error contains paths, which only an admin may see.
  return absl::AbortedError(
      "the chunks are no longer served, but not yet erased everywhere; the daemon keeps trying, "
      "and an admin's purge names the tier");
}

}  // namespace

void CacheService::ServeOn(CallQueue& queue) {
  const auto answer = [this](const auto& call) {
    call->Finish(Answer(cache_, call->caller(), call->request()));
  };
  ServeAttach(queue);
  OpenCall::Serve(queue, this, &CacheService::RequestOpenNamespace, answer);
  UnregisterCall::Serve(queue, this, &CacheService::RequestUnregisterMemory,
                        [this](const auto& call) { StartUnregistration(cache_, call); });
  LookupCall::Serve(queue, this, &CacheService::RequestLookup,
                    [this](const auto& call) { StartLookup(cache_, call); });
  ReleaseCall::Serve(queue, this, &CacheService::RequestRelease, answer);
  PinCall::Serve(queue, this, &CacheService::RequestPinChunks, answer);
  UnpinCall::Serve(queue, this, &CacheService::RequestUnpinChunks, answer);
  AuditsCall::Serve(queue, this, &CacheService::RequestReportAudits, answer);
  EngineCacheCall::Serve(queue, this, &CacheService::RequestReportEngineCache, answer);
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
                    delete ended;  // gRPC does not report the end of a call that never began.
                    return;
                  }
                  ServeAttach(queue);
                  BeginAttachment(call, call_limiter_, boot_id_);
                }));
}

grpc::Status CacheService::Put(grpc::ServerContext* context,
                               grpc::ServerReader<v1::PutRequest>* reader,
                               v1::PutResponse* response) {
  const absl::StatusOr<v1::PutResponse> result =
      TransferResponse<v1::PutResponse>(ServePut(*context, *reader));
  if (result.ok()) *response = *result;
  return ToGrpc(result.status());
}

grpc::Status CacheService::Get(grpc::ServerContext* context, const v1::GetRequest* request,
                               grpc::ServerWriter<v1::GetResponse>* writer) {
  return ToGrpc(ServeGet(*context, *request, *writer));
}

absl::StatusOr<TransferResult> CacheService::ServePut(grpc::ServerContext& context,
                                                      grpc::ServerReader<v1::PutRequest>& reader) {
  KVLOFT_ASSIGN_OR_RETURN(const CallLimiter::Stream stream, call_limiter_.AdmitStream(context));
  absl::StatusOr<FairLimiter::Permit> message_bytes = nullptr;
  absl::Duration stall_budget = StallWatch::kLimit;
  uint64_t progress_bytes = 0;
  const auto read = [&](v1::PutRequest& message) {
    if (!UnlessStalled(context, stall_budget, [&] { return reader.Read(&message); })) return false;
    progress_bytes += message.data().size();
    if (progress_bytes >= kPutProgressBytes) {
      stall_budget = StallWatch::kLimit;
      progress_bytes = 0;
    }
    message_bytes = nullptr;  // Release the previous message's bytes before charging for this one.
    message_bytes = call_limiter_.AdmitMessage(stream.caller, message);
    return message_bytes.ok();
  };
  absl::StatusOr<TransferResult> result = inline_.Put(stream.caller.tenant, read, [&] {
    return message_bytes.ok() ? UntilDeadlineOrCancel(context) : absl::ZeroDuration();
  });
  return message_bytes.ok() ? result : message_bytes.status();
}

absl::Status CacheService::ServeGet(grpc::ServerContext& context, const v1::GetRequest& request,
                                    grpc::ServerWriter<v1::GetResponse>& writer) {
  KVLOFT_ASSIGN_OR_RETURN(const CallLimiter::Stream stream, call_limiter_.AdmitStream(context));
  KVLOFT_ASSIGN_OR_RETURN(const auto bytes, call_limiter_.AdmitMessage(stream.caller, request));
  const auto write = [&](const v1::GetResponse& message) {
    absl::Duration stall_budget = StallWatch::kLimit;
    return UnlessStalled(context, stall_budget, [&] { return writer.Write(message); });
  };
  return inline_.Get(stream.caller.tenant, request, write,
                     [&] { return UntilDeadlineOrCancel(context); });
}

bool CacheService::UnlessStalled(grpc::ServerContext& context, absl::Duration& stall_budget,
                                 absl::FunctionRef<bool()> step) {
  return stalls_.Run(stall_budget, step, [&] {
    Interrupt(context, absl::DeadlineExceededError(absl::StrCat(
                           "next to no data moved for ", absl::FormatDuration(StallWatch::kLimit),
                           "; send or read the stream without such pauses")));
  });
}

void AdminService::ServeOn(CallQueue& queue) {
  events_.ServeOn(queue, *this);
  StatusCall::Serve(queue, this, &AdminService::RequestStatus, [this](const auto& call) {
    status_workers_.Post(call->caller().tenant, [this, call](const absl::Status& admitted) {
      if (!admitted.ok()) return call->Finish(admitted);
      v1::StatusResponse response;
      const Caller& caller = call->caller();
      response.set_json(
          status_json_(caller.admin ? cache_.Stats() : cache_.StatsFor(caller.tenant)));
      call->Finish(response);
    });
  });
}

grpc::Status AdminService::Drain(grpc::ServerContext* context, const v1::DrainRequest* /*request*/,
                                 v1::DrainResponse* /*response*/) {
  const absl::StatusOr<CallLimiter::Stream> stream = call_limiter_.AdmitStream(*context);
  if (!stream.ok()) return ToGrpc(stream.status());
  if (cache_.Drain([context] { return context->IsCancelled(); })) return grpc::Status::OK;
  return {grpc::StatusCode::UNAVAILABLE, "the call ended before the tiers had caught up"};
}

grpc::Status AdminService::Purge(grpc::ServerContext* context, const v1::PurgeRequest* request,
                                 v1::PurgeResponse* /*response*/) {
  const absl::StatusOr<CallLimiter::Stream> stream = call_limiter_.AdmitStream(*context);
  if (!stream.ok()) return ToGrpc(stream.status());
  // Stop waiting a little before the deadline, so that the client learns which tier has not
  // finished.
  const absl::Duration margin = std::min(UntilDeadline(*context) / 4, absl::Seconds(1));
  return ToGrpc(ServePurge(cache_, stream->caller, *request, [context, margin] {
    return UntilDeadlineOrCancel(*context) <= margin;
  }));
}

grpc::Status AdminService::Retire(grpc::ServerContext* context, const v1::RetireRequest* request,
                                  v1::RetireResponse* /*response*/) {
  const absl::StatusOr<CallLimiter::Stream> stream = call_limiter_.AdmitStream(*context);
  if (!stream.ok()) return ToGrpc(stream.status());
  const absl::Status right = RequireAdmin(stream->caller, "retire storage");
  if (!right.ok()) return ToGrpc(right);
  return ToGrpc(cache_.Retire(request->location(), [context] { return context->IsCancelled(); }));
}

}  // namespace kvloft
