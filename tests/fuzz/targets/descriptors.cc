// The descriptor socket, served by the daemon's own code over a real cache. Every request is
// answered, only sound memory is accepted, and no descriptor stays open.

#include <fcntl.h>
#include <google/protobuf/stubs/logging.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <future>

#include "absl/strings/str_replace.h"
#include "common/fence.h"
#include "common/file_io.h"
#include "server/access/caller.h"
#include "server/rpc/services/descriptor_service.h"
#include "server/tiers/pool/pool.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

constexpr uint64_t kMemoryBytes = 4 * kPageBytes;
// In a request, these stand for the ids that no fuzzer could guess.
constexpr char kAttachment[] = "<the attachment>";
constexpr char kNamespace[] = "<the  namespace>";

// Only the first is memory that the daemon may map.
enum Kind : uint8_t { kSealed, kUnsealed, kEmpty, kSocket, kKinds };

// The request follows.
struct Sending {
  uint8_t descriptors;
  uint8_t with_request;  // The others come in a second packet.
  std::array<uint8_t, 4> kinds;
};

struct Daemon {
  Daemon() { RequireOk(Resize(files[kUnsealed].get(), kMemoryBytes), "a memfd grows"); }

  const std::array<UniqueFd, kKinds> files = {
      Required(CreateSealedMemory("sealed", kMemoryBytes), "a memfd is made"),
      UniqueFd(memfd_create("unsealed", MFD_CLOEXEC)),
      Required(CreateSealedMemory("empty", 0), "a memfd is made"),
      UniqueFd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0))};
  const std::unique_ptr<Pool> pool =
      Required(Pool::Open({ScratchFolder() + "/pool", kMiB}, {}), "the pool opens");
  const SteadyClock clock;
  ThreadPool copiers{"copy", 1};
  Cache cache{*pool, {}, copiers, clock};
  const NamespaceId namespace_id = Required(
      cache.OpenNamespace(
          {.tenant = kDefaultTenant, .name = "model", .chunk_tokens = 1, .groups = {{kPageBytes}}}),
      "a namespace opens");
  const std::unique_ptr<Keyring> keyring = Required(Keyring::Open({}), "the keyring opens");
  const Authenticator authenticator{{}, *keyring, false};
  Registrar registrar{cache, copiers, nullptr};
  DescriptorService service{cache, authenticator, registrar, callers};
  FairThreadPool callers{"calls", 1, "calls"};
};

size_t OpenDescriptors() {
  return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
}

Packet Call(Daemon& daemon, const std::string& request, absl::Span<const int> descriptors,
            size_t with_request) {
  std::array<int, 2> ends{};
  Require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0, "sockets open");
  const UniqueFd client(ends[0]);
  fcntl(ends[1], F_SETFL, O_NONBLOCK);
  RequireOk(SendPacket(client.get(), request, descriptors.first(with_request)), "it is sent");
  if (with_request < descriptors.size()) {
    RequireOk(SendPacket(client.get(), "more", descriptors.subspan(with_request)), "more is sent");
  }
  shutdown(client.get(), SHUT_WR);  // So that the daemon does not wait for descriptors.
  daemon.service.Serve(UniqueFd(ends[1]));
  Packet answer = Required(ReceivePacket(client.get()), "every request is answered");
  Require(!ReceivePacket(client.get()).ok(), "the connection ends after one answer");
  return answer;
}

// Has the daemon read the last block, which faults if a region reaches too far.
void StoreFrom(Daemon& daemon, AttachmentId attachment, MemoryId memory, const v1::Layout& layout) {
  const UniqueFd file =
      Required(daemon.cache.OpenFence(attachment, kDefaultTenant), "it has a fence");
  const FencePage fence(Required(Mapping::OfFile(file.get(), FencePage::kSizeBytes), "it maps"));
  fence.slot(0).Begin(1);
  const int32_t last = std::min<uint32_t>(layout.block_count() - 1, INT32_MAX);
  std::promise<void> done;
  daemon.cache.Store(
      {.transfer = {.attachment = attachment,
                    .memory = memory,
                    .blocks = {std::vector(std::max(layout.blocks_per_chunk(), 1U), last)},
                    .fence_generation = 1,
                    .tenant = kDefaultTenant},
       .keys = {Key::Random()}},
      [&done](const absl::StatusOr<TransferResult>& /*result*/) { done.set_value(); });
  done.get_future().wait();
  daemon.copiers.WaitUntilIdle();
}

void CheckRegions(const v1::RegisterMemoryRequest& request, const Sending& sending) {
  for (const v1::Region& region : request.regions()) {
    const uint32_t index = region.host().descriptor_index();
    Require(region.has_host() && index < sending.descriptors &&
                sending.kinds[index] % kKinds == kSealed,
            "a region lies in sealed memory that was sent");
    Require(region.offset_bytes() <= kMemoryBytes &&
                region.size_bytes() <= kMemoryBytes - region.offset_bytes(),
            "a region lies inside its memory");
  }
}

bool Request(Daemon& daemon, AttachmentId attachment, absl::string_view input) {
  auto sending = Take<Sending>(input);
  if (input.empty() || input.size() > kMaxPacketBytes) return false;
  sending.descriptors %= sending.kinds.size() + 1;
  std::vector<int> descriptors(sending.descriptors);
  for (size_t i = 0; i < descriptors.size(); ++i) {
    descriptors[i] = daemon.files[sending.kinds[i] % kKinds].get();
  }
  const std::string bytes = absl::StrReplaceAll(
      input, {{kAttachment, attachment.view()}, {kNamespace, daemon.namespace_id.view()}});
  const Packet answer =
      Call(daemon, bytes, descriptors, std::min<size_t>(sending.with_request, descriptors.size()));
  v1::DescriptorResponse response;
  Require(response.ParseFromString(answer.data), "the answer is a DescriptorResponse");
  if (response.code() != 0) {
    Require(answer.descriptors.empty() && response.memory() == 0, "a refusal gives nothing");
    return false;
  }
  v1::DescriptorRequest request;
  Require(request.ParseFromString(bytes), "only a DescriptorRequest is accepted");
  Require(answer.descriptors.size() == (request.has_open_fence() ? 2 : 0),
          "only a fence comes with descriptors");
  if (request.has_open_fence()) {
    Require(request.open_fence().attachment() == attachment.view(), "the fence is the caller's");
    return true;
  }
  CheckRegions(request.register_memory(), sending);
  Require(request.register_memory().layouts_size() == 1, "each group has a layout");
  StoreFrom(daemon, attachment, MemoryId{response.memory()}, request.register_memory().layouts(0));
  return true;
}

bool Attached(Daemon& daemon, absl::string_view input) {
  const AttachmentId attachment =
      Required(daemon.cache.Attach({.tenant = kDefaultTenant}), "an engine attaches");
  const bool accepted = Request(daemon, attachment, input);
  daemon.cache.Detach(attachment);
  daemon.copiers.WaitUntilIdle();
  return accepted;
}

std::vector<std::string> Seeds() {
  v1::DescriptorRequest fence;
  fence.mutable_open_fence()->set_attachment(kAttachment);
  v1::DescriptorRequest request;
  v1::RegisterMemoryRequest& memory = *request.mutable_register_memory();
  memory.set_attachment(kAttachment);
  memory.set_namespace_id(kNamespace);
  memory.set_staging_reason("none");
  v1::Layout& layout = *memory.add_layouts();
  layout.set_blocks_per_chunk(2);
  layout.set_block_count(8);
  for (const uint32_t index : {0, 1}) {
    v1::Region& region = *memory.add_regions();
    region.mutable_host()->set_descriptor_index(index);
    region.set_offset_bytes(kMemoryBytes / 2);
    region.set_size_bytes(kMemoryBytes / 2);
    v1::Piece& piece = *layout.add_pieces();
    piece.set_region(index);
    piece.set_size_bytes(1024);
    piece.set_block_stride_bytes(1024);
    piece.set_part_offset_bytes(index * 1024);
  }
  const std::string at_once = request.SerializeAsString();
  request.set_more_descriptors(1);
  return {Packed(Sending{}) + fence.SerializeAsString(), Packed(Sending{2, 2}) + at_once,
          Packed(Sending{2, 1}) + request.SerializeAsString()};
}

bool Run(absl::string_view input) {
  static const google::protobuf::LogSilencer silencer;
  static Daemon daemon;
  // The first fence opens a descriptor that stays.
  static const size_t open = (Attached(daemon, Seeds().front()), OpenDescriptors());
  const bool accepted = Attached(daemon, input);
  Require(OpenDescriptors() == open, "no descriptor is left open");
  return accepted;
}

const bool registered = Register({"descriptors", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
