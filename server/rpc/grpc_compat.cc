#include "server/rpc/grpc_compat.h"

#include <dlfcn.h>
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/cpu.h>
#include <grpc/support/log.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>
#include <system_error>
#include <thread>

#include "absl/strings/match.h"
#include "common/log.h"
#include "common/task_queue.h"
#include "common/threads.h"

// The mangled name of grpc_core::Thread::Thread(const char*, void (*)(void*), void*, bool*, const
// Options&), which libgpr exports and gRPC's other libraries call.
#define KVLOFT_GRPC_THREAD_CONSTRUCTOR "_ZN9grpc_core6ThreadC1EPKcPFvPvES3_PbRKNS0_7OptionsE"

namespace kvloft {
namespace {

constexpr unsigned kMaxStandIns = 7;

std::atomic<bool> grpc_is_starting = false;
std::atomic<int> failed_stream_threads = 0;

// Holds the bodies of the executor threads that gRPC failed to start. Each task runs for the whole
// life of such a thread, which outlasts main, so the queue is never destroyed.
TaskQueue& MissingThreads() {
  static auto* const queue = new TaskQueue;
  return *queue;
}

void StandIn() {
  pthread_setname_np(pthread_self(), "kvloft-stand-in");
  MissingThreads().Serve();
}

void OnGrpcThreadFailed(absl::string_view name, void (*body)(void*), void* argument) {
  const absl::Status cause =
      OutOfThreads(std::make_error_code(std::errc::resource_unavailable_try_again));
  if (grpc_is_starting) {
    LogError(cause.message());
    std::_Exit(1);
  }
  if (absl::EndsWith(name, "executor")) {
    MissingThreads().Push([body, argument] { body(argument); });
  } else if (name == "grpcpp_sync_server") {
    ++failed_stream_threads;
    LogWarning("a call is refused: ", cause.message());
  }
}

}  // namespace

// This interposes gRPC's constructor: the dynamic linker prefers the program's own definition to
// libgpr's.
void ConstructGrpcThread(void* thread, const char* name, void (*body)(void*), void* argument,
                         bool* success, const void* options) asm(KVLOFT_GRPC_THREAD_CONSTRUCTOR);

void ConstructGrpcThread(void* thread, const char* name, void (*body)(void*), void* argument,
                         bool* success, const void* options) {
  static const auto construct = reinterpret_cast<decltype(&ConstructGrpcThread)>(
      dlsym(RTLD_NEXT, KVLOFT_GRPC_THREAD_CONSTRUCTOR));
  bool created = false;
  construct(thread, name, body, argument, &created, options);
  if (success != nullptr) *success = created;
  if (!created) OnGrpcThreadFailed(name, body, argument);
}

void BeginGrpcStartUp() { grpc_is_starting = true; }

void EndGrpcStartUp() {
  // gRPC's executor starts with one thread, and may grow to two for each core.
  for (unsigned i = std::min(2 * gpr_cpu_num_cores() - 1, kMaxStandIns); i > 0; --i) {
    std::thread(StandIn).detach();
  }
  grpc_is_starting = false;
}

void ReplaceMissingGrpcThreads() {
  if (!MissingThreads().empty()) StartDetached(StandIn).IgnoreError();
}

int FailedStreamThreads() { return failed_stream_threads; }

// The libraries' errors are mostly caused by clients, as a failed handshake is, so they are logged
// as warnings.
void AdoptLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* line) {
    WriteLog(line->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kInfo,
             absl::StrCat("grpc: ", line->message));
  });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*, int,
                                     const std::string& text) { LogWarning("protobuf: ", text); });
}

}  // namespace kvloft
