#include "server/rpc/library_logs.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>

#include <string>

#include "common/log.h"

namespace kvloft {

// Their errors are mostly a client's doing, such as a failed handshake, so they count as warnings.
void AdoptLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* line) {
    WriteLog(line->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kInfo,
             absl::StrCat("grpc: ", line->message));
  });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*, int,
                                     const std::string& text) { LogWarning("protobuf: ", text); });
}

}  // namespace kvloft
