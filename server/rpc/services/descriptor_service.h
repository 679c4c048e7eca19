// Serves the descriptor socket, which carries the file descriptors that gRPC cannot: an engine's
// memory in one direction, and the fence page in the other. Each connection has one request and one
// response.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/descriptor_passing.h"
#include "common/unique_fd.h"
#include "server/access/authenticator.h"
#include "server/cache/cache.h"
#include "server/rpc/limits/fair_thread_pool.h"
#include "server/rpc/services/registrar.h"

namespace kvloft {

class DescriptorService {
 public:
  // Requests are served on `workers`, which must be stopped before this object is destroyed.
  DescriptorService(Cache& cache, const Authenticator& authenticator, Registrar& registrar,
                    FairThreadPool& workers)
      : cache_(cache), authenticator_(authenticator), registrar_(registrar), workers_(workers) {}

  // `connection` must be non-blocking and readable. Any thread may call this, and it never blocks.
  void Serve(UniqueFd connection);

 private:
  struct Answer {
    std::string tenant;
    AttachmentId attachment;
    MemoryId memory{};
    double slow_copy_bytes_per_second = 0;
    UniqueFd fence;
  };

  absl::StatusOr<Answer> Handle(const UniqueFd& connection, const UnixUser& user, Packet packet);
  void Respond(const UniqueFd& connection, const absl::StatusOr<Answer>& answer);

  Cache& cache_;
  const Authenticator& authenticator_;
  Registrar& registrar_;
  FairThreadPool& workers_;
};

}  // namespace kvloft
