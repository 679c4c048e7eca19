// The services kvloft.v1.Cache and kvloft.v1.Admin.
//
// The calls that engines wait for are served asynchronously on the call queue. Put, Get, Drain,
// Purge and Retire each block one of gRPC's own threads instead. So however many of those are
// running, lookups, transfers and Status are still answered.
#pragma once

#include <functional>
#include <string>

#include "kvloft/v1/kvloft.grpc.pb.h"
#include "server/cache/cache.h"
#include "server/rpc/call_queue.h"
#include "server/rpc/limits/fair_thread_pool.h"
#include "server/rpc/limits/stall_watch.h"
#include "server/rpc/services/event_service.h"
#include "server/rpc/services/inline_transfers.h"
#include "server/rpc/services/registrar.h"

namespace kvloft {

using QueuedHintService =
    v1::Cache::WithAsyncMethod_PinChunks<v1::Cache::WithAsyncMethod_UnpinChunks<
        v1::Cache::WithAsyncMethod_ReportEngineCache<v1::Cache::Service>>>;
using QueuedCacheService =
    v1::Cache::WithAsyncMethod_Attach<v1::Cache::WithAsyncMethod_OpenNamespace<
        v1::Cache::WithAsyncMethod_RegisterMemory<v1::Cache::WithAsyncMethod_UnregisterMemory<
            v1::Cache::WithAsyncMethod_Lookup<v1::Cache::WithAsyncMethod_Load<
                v1::Cache::WithAsyncMethod_Release<v1::Cache::WithAsyncMethod_Store<
                    v1::Cache::WithAsyncMethod_ReportAudits<QueuedHintService>>>>>>>>>;

class CacheService final : public QueuedCacheService {
 public:
  CacheService(Cache& cache, CallLimiter& call_limiter, Registrar& registrar,
               FairThreadPool& registrations)
      : cache_(cache),
        call_limiter_(call_limiter),
        registrar_(registrar),
        registrations_(registrations),
        inline_(cache, call_limiter.message_limit_bytes()) {}

  // Call it once the server has started.
  void ServeOn(CallQueue& queue);

  grpc::Status Put(grpc::ServerContext* context, grpc::ServerReader<v1::PutRequest>* reader,
                   v1::PutResponse* response) override;
  grpc::Status Get(grpc::ServerContext* context, const v1::GetRequest* request,
                   grpc::ServerWriter<v1::GetResponse>* writer) override;

 private:
  void ServeAttach(CallQueue& queue);
  absl::StatusOr<TransferResult> ServePut(grpc::ServerContext& context,
                                          grpc::ServerReader<v1::PutRequest>& reader);
  absl::Status ServeGet(grpc::ServerContext& context, const v1::GetRequest& request,
                        grpc::ServerWriter<v1::GetResponse>& writer);
  bool UnlessStalled(grpc::ServerContext& context, absl::Duration& stall_budget,
                     absl::FunctionRef<bool()> step);

  Cache& cache_;
  CallLimiter& call_limiter_;
  Registrar& registrar_;
  FairThreadPool& registrations_;
  const BootId boot_id_ = BootId::Random();
  InlineTransfers inline_;
  StallWatch stalls_;
};

class AdminService final : public QueuedAdminService {
 public:
  AdminService(Cache& cache, CallLimiter& call_limiter,
               std::function<std::string(const CacheStats&)> status_json)
      : cache_(cache),
        call_limiter_(call_limiter),
        status_json_(std::move(status_json)),
        events_(cache, call_limiter) {}

  // Call it once the server has started.
  void ServeOn(CallQueue& queue);

  grpc::Status Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override;
  grpc::Status Purge(grpc::ServerContext* context, const v1::PurgeRequest* request,
                     v1::PurgeResponse* response) override;
  grpc::Status Retire(grpc::ServerContext* context, const v1::RetireRequest* request,
                      v1::RetireResponse* response) override;

 private:
  Cache& cache_;
  CallLimiter& call_limiter_;
  const std::function<std::string(const CacheStats&)> status_json_;
  FairThreadPool status_workers_{"kvloft-status", 1, "Status calls"};
  EventService events_;
};

}  // namespace kvloft
