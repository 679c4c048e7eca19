// A gRPC completion queue, the threads that serve it, and the unary calls that run on it.
//
// gRPC's callback API would need less code. But where it has no background poller, its threads
// sleep for 100 ms after an idle second, and a lookup would have to wait for them.
#pragma once

#include <grpc/grpc.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_unary_call.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "server/rpc/limits/call_limiter.h"

namespace kvloft {

inline grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, and clients refuse headers of more than 8 KiB.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

// Cancels a call with the given status, whatever the call is waiting for. Any thread may call it.
inline void Interrupt(grpc::ServerContext& context, const absl::Status& reason) {
  grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(reason.code()),
                               std::string(reason.message()).c_str(), nullptr);
}

// Any thread may call it.
class CallQueue {
 public:
  // A completion runs on one of the queue's threads when an operation ends. It must not block.
  using Completion = absl::AnyInvocable<void(bool ok)>;

  // Close() waits until no guard is left. Each call owns one for as long as it may start an
  // operation.
  class CallGuard {
   public:
    explicit CallGuard(CallQueue& queue) : queue_(queue) {
      MutexLock lock(queue_.mutex_);
      ++queue_.open_calls_;
    }
    CallGuard(const CallGuard&) = delete;
    CallGuard& operator=(const CallGuard&) = delete;
    ~CallGuard() {
      MutexLock lock(queue_.mutex_);
      if (--queue_.open_calls_ == 0) queue_.released_.Signal();
    }

   private:
    CallQueue& queue_;
  };

  CallQueue(std::unique_ptr<grpc::ServerCompletionQueue> queue, CallLimiter& call_limiter,
            int threads)
      : queue_(std::move(queue)), call_limiter_(call_limiter), threads_("kvloft-rpc", threads) {
    for (int i = 0; i < threads; ++i) threads_.Post([this] { Run(); });
  }

  // Waits for the last call to end. The server must have been shut down, but not yet destroyed.
  void Close() {
    {
      MutexLock lock(mutex_);
      while (open_calls_ > 0) released_.Wait(mutex_);
    }
    queue_->Shutdown();
    threads_.WaitUntilIdle();
  }

  grpc::ServerCompletionQueue* get() const { return queue_.get(); }
  CallLimiter& call_limiter() const { return call_limiter_; }
  // Makes the gRPC tag for one operation. The queue deletes the tag after running it.
  static Completion* Tag(Completion completion) { return new Completion(std::move(completion)); }

 private:
  void Run() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
      const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
      (*completion)(ok);
    }
  }

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  CallLimiter& call_limiter_;
  Mutex mutex_;
  CondVar released_;
  int open_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  ThreadPool threads_;
};

template <typename Request, typename Response>
class UnaryCall : public std::enable_shared_from_this<UnaryCall<Request, Response>> {
 public:
  using Ptr = std::shared_ptr<UnaryCall>;
  // The handler runs on one of the queue's threads for each call that is admitted. It, or whatever
  // it passes the call to, must call Finish exactly once.
  using Handler = std::function<void(const Ptr&)>;

  // Serves one method until the server is shut down. `request_method` is the generated Request...
  // method of the service.
  template <typename Service, typename RequestMethod>
  static void Serve(CallQueue& queue, Service* service, RequestMethod request_method,
                    const Handler& handler) {
    const auto call = std::make_shared<UnaryCall>(queue);
    (service->*request_method)(&call->context_, &call->request_, &call->writer_, queue.get(),
                               queue.get(), CallQueue::Tag([=, &queue](bool ok) {
                                 if (!ok) return;
                                 Serve(queue, service, request_method, handler);
                                 const absl::Status admitted = call->Admit();
                                 if (admitted.ok()) return handler(call);
                                 // Free the request now, since the client may never read the error.
                                 call->request_ = Request();
                                 call->Finish(admitted);
                               }));
  }

  explicit UnaryCall(CallQueue& queue)
      : guard_(queue), call_limiter_(queue.call_limiter()), writer_(&context_) {}

  const grpc::ServerContext& context() const { return context_; }
  const Caller& caller() const { return caller_; }
  const Request& request() const { return request_; }

  // Sends the reply without blocking. Any thread may call it.
  void Finish(const absl::StatusOr<Response>& response) {
    const absl::Status status = response.ok() ? AdmitAnswer(*response) : response.status();
    void* tag = CallQueue::Tag([call = this->shared_from_this()](bool) {});
    if (status.ok()) return writer_.Finish(*response, grpc::Status::OK, tag);
    writer_.FinishWithError(ToGrpc(status), tag);
  }

 private:
  absl::Status Admit() {
    KVLOFT_ASSIGN_OR_RETURN(caller_, call_limiter_.Identify(context_));
    KVLOFT_ASSIGN_OR_RETURN(request_bytes_, call_limiter_.AdmitMessage(caller_, request_));
    return absl::OkStatus();
  }

  // Charges a large response to the tenant's limit. A small one is never refused, so a call that
  // has changed something can always say so.
  absl::Status AdmitAnswer(const Response& response) {
    if (response.ByteSizeLong() < CallLimiter::kCallOverheadBytes) return absl::OkStatus();
    KVLOFT_ASSIGN_OR_RETURN(response_bytes_, call_limiter_.AdmitMessage(caller_, response));
    return absl::OkStatus();
  }

  const CallQueue::CallGuard guard_;
  CallLimiter& call_limiter_;
  Caller caller_;
  FairLimiter::Permit request_bytes_;
  FairLimiter::Permit response_bytes_;
  grpc::ServerContext context_;
  Request request_;
  grpc::ServerAsyncResponseWriter<Response> writer_;
};

}  // namespace kvloft
