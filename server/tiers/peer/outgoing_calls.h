// The calls that are under way to peers, and the threads that see them through. Any thread may call
// it.
#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "common/credentials.h"
#include "common/mutex.h"
#include "common/thread_pool.h"

namespace kvloft {

class OutgoingCalls {
 public:
  // Must not wait.
  using Completion = absl::AnyInvocable<void(bool ok)>;

  explicit OutgoingCalls(const std::string& token_file);
  ~OutgoingCalls();

  // Cancels every call, also those that completions begin from now on, and waits for them all.
  // Nobody else may begin one afterwards.
  void Close();
  // Reads a file, which is why no call does it.
  void RefreshToken();

  // For one call, with the token.
  std::shared_ptr<grpc::ClientContext> NewContext(absl::Duration timeout);
  grpc::CompletionQueue* queue() { return &queue_; }
  // For one operation on that queue.
  void* Tag(Completion completion);
  // Runs it soon, on another thread.
  void Post(Completion completion);

 private:
  void Complete(void* tag, bool ok);

  TokenSource token_source_;
  grpc::CompletionQueue queue_;
  Mutex mutex_;
  CondVar completed_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<grpc::ClientContext*> contexts_ ABSL_GUARDED_BY(mutex_);
  size_t tags_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  ThreadPool posted_{"kvloft-peer", 1};
  ThreadPool pollers_;
};

}  // namespace kvloft
