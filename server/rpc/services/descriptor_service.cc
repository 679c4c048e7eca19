#include "server/rpc/services/descriptor_service.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "common/mutex.h"
#include "common/status.h"
#include "server/rpc/messages.h"

namespace kvloft {
namespace {

constexpr size_t kMaxDescriptors = 16384;
constexpr absl::Duration kMoreDescriptorsTimeout = absl::Seconds(5);

// Returns a descriptor that becomes readable once this process has exited, or -1. It is a pidfd, or
// a pipe where the kernel has none. It and the pipe's other end are never closed, because a copy
// may write to an engine's memory for as long as any thread is alive.
int ExitDescriptor() {
  static Mutex mutex;
  static int descriptor = -1;
  MutexLock lock(mutex);
  if (descriptor < 0) descriptor = static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0));
  std::array<int, 2> ends{};
  if (descriptor < 0 && pipe2(ends.data(), O_CLOEXEC) == 0) descriptor = ends[0];
  return descriptor;
}

bool AwaitPacket(const UniqueFd& connection, absl::Time deadline) {
  pollfd readable{.fd = connection.get(), .events = POLLIN};
  const int64_t left_ms = absl::ToInt64Milliseconds(deadline - absl::Now());
  return left_ms > 0 && TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(left_ms))) > 0;
}

// Closing a socket with unread packets would reset the connection, and the client would lose the
// reply. A client that is still sending gets EPIPE, and can then read the reply.
void DiscardUnread(const UniqueFd& connection) {
  shutdown(connection.get(), SHUT_RD);
  for (char first = 0; recv(connection.get(), &first, 1, 0) > 0;) {
  }
}

absl::Status ReceiveMore(const UniqueFd& connection, size_t count,
                         std::vector<UniqueFd>& descriptors) {
  const size_t total = descriptors.size() + count;
  if (total > kMaxDescriptors) {
    return absl::ResourceExhaustedError(absl::StrCat("a registration has at most ", kMaxDescriptors,
                                                     " descriptors; use larger allocations"));
  }
  const absl::Time deadline = absl::Now() + kMoreDescriptorsTimeout;
  while (descriptors.size() < total) {
    if (!AwaitPacket(connection, deadline)) {
      return InvalidArgument("only ", descriptors.size(), " of ", total,
                             " descriptors came; send the others at once");
    }
    KVLOFT_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(connection.get()));
    std::ranges::move(packet.descriptors, std::back_inserter(descriptors));
  }
  return absl::OkStatus();
}

}  // namespace

void DescriptorService::Serve(UniqueFd connection) {
  const absl::StatusOr<UnixUser> user = UserOfSocket(connection.get());
  if (!user.ok()) return Respond(connection, user.status());
  // The queue is shared fairly among users, since the token, and so the tenant, is not yet known.
  workers_.Post(
      absl::StrCat("user ", user->uid),
      [this, user = *user, connection = std::move(connection)](const absl::Status& admitted) {
        if (!admitted.ok()) return Respond(connection, admitted);
        absl::StatusOr<Packet> packet = ReceivePacket(connection.get());
        if (!packet.ok()) return Respond(connection, packet.status());
        // Handle closes the descriptors before we reply, since each one keeps its memory allocated.
        const absl::StatusOr<Answer> answer = Handle(connection, user, *std::move(packet));
        Respond(connection, answer);
      });
}

absl::StatusOr<DescriptorService::Answer> DescriptorService::Handle(const UniqueFd& connection,
                                                                    const UnixUser& user,
                                                                    Packet packet) {
  v1::DescriptorRequest request;
  if (!request.ParseFromString(packet.data)) {
    return InvalidArgument("the packet is not a kvloft.v1.DescriptorRequest");
  }
  Evidence evidence{.user = std::make_shared<const UnixUser>(user)};
  if (!request.token().empty()) evidence.token = request.token();
  KVLOFT_ASSIGN_OR_RETURN(const Caller caller, authenticator_.Identify(evidence));
  KVLOFT_RETURN_IF_ERROR(ReceiveMore(connection, request.more_descriptors(), packet.descriptors));
  Answer answer{.tenant = caller.tenant};
  if (request.has_register_memory()) {
    KVLOFT_ASSIGN_OR_RETURN(answer.attachment,
                            ReadAttachmentId(request.register_memory().attachment()));
    KVLOFT_ASSIGN_OR_RETURN(
        const v1::RegisterMemoryResponse registered,
        registrar_.Register(caller.tenant, request.register_memory(), packet.descriptors));
    answer.memory = MemoryId{registered.memory()};
    answer.slow_copy_bytes_per_second = registered.slow_copy_bytes_per_second();
  } else if (request.has_open_fence()) {
    KVLOFT_ASSIGN_OR_RETURN(const AttachmentId attachment,
                            ReadAttachmentId(request.open_fence().attachment()));
    if (ExitDescriptor() < 0) return ErrnoError("cannot open a pidfd or a pipe");
    KVLOFT_ASSIGN_OR_RETURN(answer.fence, cache_.OpenFence(attachment, caller.tenant));
  } else {
    return InvalidArgument("the request has no call; set open_fence or register_memory");
  }
  return answer;
}

void DescriptorService::Respond(const UniqueFd& connection, const absl::StatusOr<Answer>& answer) {
  v1::DescriptorResponse response;
  response.set_code(static_cast<int>(answer.status().code()));
  // The message is never empty, because an empty packet reads like a closed socket.
  response.set_message(answer.ok() ? "ok" : std::string(answer.status().message()));
  std::vector<int> descriptors;
  if (answer.ok()) {
    response.set_memory(static_cast<uint64_t>(answer->memory));
    response.set_slow_copy_bytes_per_second(answer->slow_copy_bytes_per_second);
    if (answer->fence.valid()) descriptors = {answer->fence.get(), ExitDescriptor()};
  }
  DiscardUnread(connection);
  const absl::Status sent = SendPacket(connection.get(), response.SerializeAsString(), descriptors);
  // The client never learned the memory's id, so it could not unregister the memory itself.
  if (!sent.ok() && answer.ok() && answer->memory != MemoryId{}) {
    cache_.UnregisterMemory(answer->attachment, answer->memory, nullptr, answer->tenant)
        .IgnoreError();
  }
}

}  // namespace kvloft
