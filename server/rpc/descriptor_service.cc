#include "server/rpc/descriptor_service.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "common/mutex.h"
#include "common/status.h"
#include "server/rpc/messages.h"

namespace kvloft {
namespace {

// Becomes readable once this process is gone, or is -1. Neither it nor the other end of the pipe is
// ever closed: a copy may land in an engine's memory for as long as any thread lives.
int ExitDescriptor() {
  static Mutex mutex;
  static int descriptor = -1;
  MutexLock lock(mutex);
  if (descriptor < 0) descriptor = static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0));
  std::array<int, 2> ends{};
  if (descriptor < 0 && pipe2(ends.data(), O_CLOEXEC) == 0) descriptor = ends[0];
  return descriptor;
}

}  // namespace

void DescriptorService::Serve(UniqueFd connection) {
  workers_.Post([this, connection = std::move(connection)](const absl::Status& admitted) {
    // Read even if it is refused: closing on unread data would reset the connection.
    const absl::StatusOr<Packet> packet = ReceivePacket(connection.get());
    if (!packet.ok()) return Respond(connection, packet.status());
    if (!admitted.ok()) return Respond(connection, admitted);
    Respond(connection, Handle(*packet));
  });
}

absl::StatusOr<DescriptorService::Answer> DescriptorService::Handle(const Packet& packet) {
  v1::DescriptorRequest request;
  if (!request.ParseFromString(packet.data)) {
    return InvalidArgument("the packet is not a kvloft.v1.DescriptorRequest");
  }
  Answer answer;
  if (request.has_register_memory()) {
    KVLOFT_ASSIGN_OR_RETURN(answer.memory,
                            registrar_.Register(request.register_memory(), packet.descriptors));
  } else if (request.has_open_fence()) {
    KVLOFT_ASSIGN_OR_RETURN(const AttachmentId attachment,
                            ReadAttachmentId(request.open_fence().attachment()));
    if (ExitDescriptor() < 0) return ErrnoError("cannot open a pidfd or a pipe");
    KVLOFT_ASSIGN_OR_RETURN(answer.fence, cache_.OpenFence(attachment));
  } else {
    return InvalidArgument("the request has no call; set open_fence or register_memory");
  }
  return answer;
}

void DescriptorService::Respond(const UniqueFd& connection, const absl::StatusOr<Answer>& answer) {
  v1::DescriptorResponse response;
  response.set_code(static_cast<int>(answer.status().code()));
  // Never empty, because an empty packet reads like a closed socket.
  response.set_message(answer.ok() ? "ok" : std::string(answer.status().message()));
  std::vector<int> descriptors;
  if (answer.ok()) {
    response.set_memory(static_cast<uint64_t>(answer->memory));
    if (answer->fence.valid()) descriptors = {answer->fence.get(), ExitDescriptor()};
  }
  // If the client has left, what it registered ends with its attachment.
  SendPacket(connection.get(), response.SerializeAsString(), descriptors).IgnoreError();
}

}  // namespace kvloft
