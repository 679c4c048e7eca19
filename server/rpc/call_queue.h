// A gRPC completion queue, the threads that serve it, and unary calls on it.
//
// gRPC's callback API would be shorter, but where it has no background poller its threads sleep for
// 100 ms after an idle second, and a lookup would wait for them.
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

// Ends a call from any thread, whatever it is waiting for.
inline void Interrupt(grpc::ServerContext& context, const absl::Status& reason) {
  grpc_call_cancel_with_status(context.c_call(), static_cast<grpc_status_code>(reason.code()),
                               std::string(reason.message()).c_str(), nullptr);
}

// Any thread may call it.
class CallQueue {
 public:
  // Runs on a thread of the queue when an operation ends. It must not wait.
  using Completion = absl::AnyInvocable<void(bool ok)>;

  // Keeps the queue open. Each call has one for as long as it may start an operation.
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

  // Waits for the last call. The server must have been shut down, and must still exist.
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
  // The tag for one operation. The queue deletes it after running it.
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
  // Runs on a thread of the queue, unless the caller is refused. It, or whatever it passes the call
  // to, calls Finish once.
  using Handler = std::function<void(const Ptr&)>;

  // Serves a method until the server is shut down. `ask` is the service's generated Request method.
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
                                 call->request_ =
                                     Request();  // The client may never read the refusal.
                                 call->Finish(admitted);
                               }));
  }

  explicit UnaryCall(CallQueue& queue)
      : guard_(queue), call_limiter_(queue.call_limiter()), writer_(&context_) {}

  const grpc::ServerContext& context() const { return context_; }
  const Caller& caller() const { return caller_; }
  const Request& request() const { return request_; }

  // Any thread may call it. It does not wait.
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

  // A short answer, such as that of a call which has changed something, is never refused.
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
