#include "client/cpp/internal/channel.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <optional>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/memory/memory.h"
#include "client/cpp/internal/watchdog.h"
#include "common/grpc_credentials.h"
#include "common/mutex.h"
#include "common/size.h"
#include "common/status.h"
#include "kvloft/v1/kvloft.grpc.pb.h"

namespace kvloft::client::internal {
namespace {

using CacheStub = v1::Cache::Stub;

constexpr size_t kPutMessageBytes = kMiB;
// The status of 1,024 namespaces with the largest fingerprints fits.
constexpr int kMaxResponseBytes = 256 * kMiB;

absl::Status FromGrpc(const grpc::Status& status) {
  // gRPC reports a daemon that goes away in the middle of a call under these codes too.
  if (status.error_code() == grpc::CANCELLED || status.error_code() == grpc::UNKNOWN) {
    return absl::UnavailableError(status.error_message());
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

std::chrono::system_clock::time_point After(absl::Duration time) {
  return std::chrono::system_clock::now() + absl::ToChronoMicroseconds(time);
}

grpc::ChannelArguments CommonArguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxResponseBytes);
  return arguments;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> TcpChannel(const std::string& target,
                                                          const Credentials& credentials,
                                                          absl::Duration timeout) {
  grpc::ChannelArguments arguments = CommonArguments();
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // An http_proxy in the environment is meant for the internet, not for the cache.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // With these gRPC sets TCP_USER_TIMEOUT, so the kernel does the watchdog's job.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, absl::ToInt64Milliseconds(absl::Hours(2)));
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                   std::clamp<int64_t>(absl::ToInt64Milliseconds(timeout), 1, INT_MAX));
  return OpenTcpChannel(target, credentials, arguments);
}

// Anyone can create the folder of a user's default socket, and would be handed the engine's memory.
absl::Status CheckDefaultFolder(const std::string& socket_path) {
  const std::string folder = absl::StrCat("/tmp/kvloft-", geteuid());
  struct stat info{};
  if (!socket_path.starts_with(folder + "/") || lstat(folder.c_str(), &info) != 0 ||
      info.st_uid == geteuid()) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat(folder, " belongs to user ", info.st_uid, "; remove it, or set KVLOFT_ADDRESS"));
}

absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path) {
  KVLOFT_RETURN_IF_ERROR(CheckDefaultFolder(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.valid() && connect(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) {
    return fd;
  }
  return absl::UnavailableError(std::generic_category().message(errno));
}

// An asynchronous call. Its address is its tag on the completion queue, where it has one step
// outstanding at a time.
struct Operation {
  virtual ~Operation() = default;
  // Handles the completion of a step. Returns whether it has started another.
  virtual bool Proceed(bool ok) = 0;
  void* tag() { return this; }

  std::optional<Watchdog::Watch> watch;
  grpc::ClientContext context;
  grpc::Status status;
};

template <typename Response>
struct UnaryOperation final : Operation {
  bool Proceed(bool /*ok*/) override {
    if constexpr (requires { response.count(); }) {
      if (status.ok()) {
        TransferAnswer answer{response.count(), response.reason()};
        if constexpr (requires { response.origins(); }) {
          answer.origins.assign(response.origins().begin(), response.origins().end());
        }
        on_answer(std::move(answer));
      } else {
        on_answer(FromGrpc(status));
      }
    }
    return false;
  }

  std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
  Response response;
  OnAnswer on_answer;
};

struct AttachOperation final : Operation {
  enum class Step { kStarting, kReading, kFinishing };

  bool Proceed(bool ok) override {
    if (step == Step::kFinishing) {
      on_event(status.ok() ? absl::UnavailableError("the daemon is stopping") : FromGrpc(status));
      return false;
    }
    if (ok && step == Step::kReading) on_event(response);
    step = ok ? Step::kReading : Step::kFinishing;
    if (ok) {
      reader->Read(&response, tag());
    } else {
      reader->Finish(&status, tag());
    }
    return true;
  }

  Step step = Step::kStarting;
  std::unique_ptr<grpc::ClientAsyncReader<v1::AttachResponse>> reader;
  v1::AttachResponse response;
  absl::AnyInvocable<void(absl::StatusOr<v1::AttachResponse>)> on_event;
};

CancelCall Canceller(const std::shared_ptr<Operation>& operation) {
  return [weak = std::weak_ptr(operation)] {
    if (const std::shared_ptr<Operation> alive = weak.lock()) alive->context.TryCancel();
  };
}

}  // namespace

struct Poller::Queue {
  // Returns false if the poller is stopping. The operation must not start then.
  bool Add(const std::shared_ptr<Operation>& operation) {
    MutexLock lock(mutex);
    if (!stopping) operations.emplace(operation.get(), operation);
    return !stopping;
  }

  void Run() {
    for (Deadline sweep(Watchdog::kSweepInterval);;) {
      void* tag = nullptr;
      bool ok = false;
      const auto event = completions.AsyncNext(&tag, &ok, After(sweep.left()));
      if (event == grpc::CompletionQueue::SHUTDOWN) return;
      if (event == grpc::CompletionQueue::GOT_EVENT) Proceed(*static_cast<Operation*>(tag), ok);
      if (!sweep.passed()) continue;
      watchdog.Sweep();
      sweep = Deadline(Watchdog::kSweepInterval);
    }
  }

  void Proceed(Operation& operation, bool ok) {
    if (operation.Proceed(ok)) return;
    // The operation is destroyed outside the lock, because its callback may hold an object whose
    // destructor starts a call.
    std::shared_ptr<Operation> ended;
    MutexLock lock(mutex);
    ended = std::move(operations.extract(&operation).mapped());
    if (operations.empty()) emptied.SignalAll();
  }

  Watchdog watchdog;
  grpc::CompletionQueue completions;
  Mutex mutex{LockRank::kClientChannel};
  CondVar emptied;
  absl::flat_hash_map<Operation*, std::shared_ptr<Operation>> operations ABSL_GUARDED_BY(mutex);
  bool stopping ABSL_GUARDED_BY(mutex) = false;
  std::thread thread;
};

Poller::Poller() : queue_(std::make_unique<Queue>()) {
  queue_->thread = std::thread([queue = queue_.get()] { queue->Run(); });
  pthread_setname_np(queue_->thread.native_handle(), "kvloft-poll");
}

Poller::~Poller() {
  {
    MutexLock lock(queue_->mutex);
    queue_->stopping = true;
    for (const auto& entry : queue_->operations) entry.first->context.TryCancel();
    queue_->watchdog.ShutDownAll();
    while (!queue_->operations.empty()) queue_->emptied.Wait(queue_->mutex);
  }
  queue_->completions.Shutdown();
  queue_->thread.join();
}

struct Channel::Impl {
  Impl(Poller::Queue& queue, const std::shared_ptr<grpc::Channel>& channel,
       std::shared_ptr<const UniqueFd> socket, const std::string& token_file)
      : queue(queue),
        cache(channel),
        admin(channel),
        socket(std::move(socket)),
        tokens(token_file) {}

  // Sets the call's token and deadline. The caller holds the result until the call has ended.
  Watchdog::Watch Prepare(grpc::ClientContext& context, Deadline deadline) {
    AddToken(tokens, context);
    context.set_deadline(After(deadline.left()));
    return {queue.watchdog, socket, deadline};
  }

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(Stub& stub,
                                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, Deadline deadline) {
    grpc::ClientContext context;
    const Watchdog::Watch watch = Prepare(context, deadline);
    Response response;
    KVLOFT_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
    return response;
  }

  template <typename Request, typename Response>
  CancelCall Start(std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (CacheStub::*prepare)(
                       grpc::ClientContext*, const Request&, grpc::CompletionQueue*),
                   const Request& request, Deadline deadline, OnAnswer on_answer) {
    const auto call = std::make_shared<UnaryOperation<Response>>();
    call->on_answer = std::move(on_answer);
    AddToken(tokens, call->context);
    call->context.set_deadline(After(deadline.left()));
    call->watch.emplace(queue.watchdog, socket, deadline);
    if (queue.Add(call)) {
      call->reader = (cache.*prepare)(&call->context, request, &queue.completions);
      call->reader->StartCall();
      call->reader->Finish(&call->response, &call->status, call->tag());
    }
    return Canceller(call);
  }

  Poller::Queue& queue;
  CacheStub cache;
  v1::Admin::Stub admin;
  const std::shared_ptr<const UniqueFd> socket;  // Null for TCP.
  TokenSource tokens;
};

absl::StatusOr<std::unique_ptr<Channel>> Channel::Open(Poller& poller, const Address& address,
                                                       const Credentials& credentials,
                                                       absl::Duration timeout) {
  std::shared_ptr<grpc::Channel> channel;
  std::shared_ptr<const UniqueFd> socket;
  if (address.is_unix()) {
    KVLOFT_ASSIGN_OR_RETURN(UniqueFd fd, ConnectUnix(address.socket_path));
    const int for_grpc = fcntl(fd.get(), F_DUPFD_CLOEXEC, 0);
    if (for_grpc < 0) return ErrnoError("cannot connect to ", address.target);
    channel = grpc::CreateCustomInsecureChannelFromFd(address.target, for_grpc, CommonArguments());
    socket = std::make_shared<UniqueFd>(std::move(fd));
  } else {
    KVLOFT_ASSIGN_OR_RETURN(channel, TcpChannel(address.target, credentials, timeout));
  }
  return absl::WrapUnique(
      new Channel(std::make_unique<Impl>(*poller.queue_, channel, socket, credentials.token_file)));
}

Channel::Channel(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Channel::~Channel() = default;

std::string Channel::Token() { return impl_->tokens.Current(); }

absl::StatusOr<v1::OpenNamespaceResponse> Channel::Call(const v1::OpenNamespaceRequest& request,
                                                        Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::OpenNamespace, request, deadline);
}

absl::StatusOr<v1::RegisterMemoryResponse> Channel::Call(const v1::RegisterMemoryRequest& request,
                                                         Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::RegisterMemory, request, deadline);
}

absl::StatusOr<v1::UnregisterMemoryResponse> Channel::Call(
    const v1::UnregisterMemoryRequest& request, Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::UnregisterMemory, request, deadline);
}

absl::StatusOr<v1::LookupResponse> Channel::Call(const v1::LookupRequest& request,
                                                 Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::Lookup, request, deadline);
}

absl::StatusOr<v1::ReleaseResponse> Channel::Call(const v1::ReleaseRequest& request,
                                                  Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::Release, request, deadline);
}

absl::StatusOr<v1::ReportEngineCacheResponse> Channel::Call(
    const v1::ReportEngineCacheRequest& request, Deadline deadline) {
  return impl_->Call(impl_->cache, &CacheStub::ReportEngineCache, request, deadline);
}

absl::StatusOr<v1::StatusResponse> Channel::Call(const v1::StatusRequest& request,
                                                 Deadline deadline) {
  return impl_->Call(impl_->admin, &v1::Admin::Stub::Status, request, deadline);
}

absl::StatusOr<v1::DrainResponse> Channel::Call(const v1::DrainRequest& request,
                                                Deadline deadline) {
  return impl_->Call(impl_->admin, &v1::Admin::Stub::Drain, request, deadline);
}

absl::StatusOr<v1::PurgeResponse> Channel::Call(const v1::PurgeRequest& request,
                                                Deadline deadline) {
  return impl_->Call(impl_->admin, &v1::Admin::Stub::Purge, request, deadline);
}

absl::StatusOr<v1::RetireResponse> Channel::Call(const v1::RetireRequest& request,
                                                 Deadline deadline) {
  return impl_->Call(impl_->admin, &v1::Admin::Stub::Retire, request, deadline);
}

absl::StatusOr<v1::PutResponse> Channel::Put(v1::PutRequest first,
                                             absl::Span<const std::string> chunks,
                                             Deadline deadline) {
  grpc::ClientContext context;
  const Watchdog::Watch watch = impl_->Prepare(context, deadline);
  v1::PutResponse response;
  const auto writer = impl_->cache.Put(&context, &response);
  v1::PutRequest message = std::move(first);
  bool open = true;
  for (absl::string_view rest : chunks) {
    while (open && !rest.empty()) {
      const absl::string_view piece = rest.substr(0, kPutMessageBytes - message.data().size());
      message.mutable_data()->append(piece.data(), piece.size());
      rest.remove_prefix(piece.size());
      if (message.data().size() < kPutMessageBytes) continue;
      open = writer->Write(message);
      message.Clear();
    }
  }
  // A write fails only when the call has ended, and Finish says why.
  if (open && (message.ByteSizeLong() == 0 || writer->Write(message))) writer->WritesDone();
  KVLOFT_RETURN_IF_ERROR(FromGrpc(writer->Finish()));
  return response;
}

absl::Status Channel::Get(const v1::GetRequest& request, Deadline deadline,
                          absl::FunctionRef<void(absl::string_view)> on_data) {
  grpc::ClientContext context;
  const Watchdog::Watch watch = impl_->Prepare(context, deadline);
  const auto reader = impl_->cache.Get(&context, request);
  v1::GetResponse message;
  while (reader->Read(&message)) on_data(message.data());
  return FromGrpc(reader->Finish());
}

CancelCall Channel::Attach(const v1::AttachRequest& request,
                           absl::AnyInvocable<void(absl::StatusOr<v1::AttachResponse>)> on_event) {
  const auto call = std::make_shared<AttachOperation>();
  call->on_event = std::move(on_event);
  AddToken(impl_->tokens, call->context);
  call->watch.emplace(impl_->queue.watchdog, impl_->socket, Deadline(absl::InfiniteDuration()));
  if (impl_->queue.Add(call)) {
    call->reader =
        impl_->cache.PrepareAsyncAttach(&call->context, request, &impl_->queue.completions);
    call->reader->StartCall(call->tag());
  }
  return Canceller(call);
}

CancelCall Channel::Start(const v1::LoadRequest& request, Deadline deadline, OnAnswer on_answer) {
  return impl_->Start(&CacheStub::PrepareAsyncLoad, request, deadline, std::move(on_answer));
}

CancelCall Channel::Start(const v1::StoreRequest& request, Deadline deadline, OnAnswer on_answer) {
  return impl_->Start(&CacheStub::PrepareAsyncStore, request, deadline, std::move(on_answer));
}

void Channel::Send(const v1::ReleaseRequest& request, Deadline deadline) {
  impl_->Start(&CacheStub::PrepareAsyncRelease, request, deadline, nullptr);
}

void Channel::Send(const v1::UnregisterMemoryRequest& request, Deadline deadline) {
  impl_->Start(&CacheStub::PrepareAsyncUnregisterMemory, request, deadline, nullptr);
}

}  // namespace kvloft::client::internal
