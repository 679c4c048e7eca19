#include "server/cache/model/attachments.h"

#include <fcntl.h>

#include <algorithm>

#include "common/memory_budget.h"
#include "common/printable.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr size_t kMaxAttachments = 1024;
constexpr size_t kMaxRegistrations = 256;
constexpr uint64_t kMaxPieces = uint64_t{1} << 22;
constexpr size_t kMaxShownBytes = 512;
constexpr size_t kMaxStoppedNamespaces = 64;

absl::Status UnknownAttachment() { return absl::NotFoundError("unknown attachment; attach again"); }
absl::Status UnknownMemory() { return absl::NotFoundError("unknown memory; register it again"); }

// Bounds a client's UTF-8 text without cutting a character in two, and makes it one safe line.
std::string ShownText(absl::string_view text) {
  size_t size_bytes = std::min(text.size(), kMaxShownBytes);
  const auto continues = [](unsigned char byte) { return (byte & 0xC0U) == 0x80U; };
  while (size_bytes > 0 && size_bytes < text.size() && continues(text[size_bytes])) --size_bytes;
  return Printable(std::string(text.substr(0, size_bytes)));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Registration>> Registration::Create(
    std::shared_ptr<const Namespace> space, std::shared_ptr<EngineMemory> memory,
    const std::vector<LayoutSpec>& specs, FairLimiter::Permit pieces) {
  if (specs.size() != space->groups()) {
    return InvalidArgument("there are ", specs.size(), " layouts for ", space->groups(),
                           " groups; send one for each");
  }
  auto layouts = WithPermits(std::make_shared<std::vector<Layout>>(), std::move(pieces));
  for (size_t group = 0; group < specs.size(); ++group) {
    absl::StatusOr<Layout> layout = Layout::Create(
        specs[group], space->spec().groups[group].chunk_bytes, memory->region_sizes());
    if (!layout.ok()) return WithContext(absl::StrCat("layout ", group), layout.status());
    layouts->push_back(*std::move(layout));
  }
  KVLOFT_RETURN_IF_ERROR(memory->Prepare(*layouts));
  return std::make_shared<const Registration>(
      Registration{std::move(space), std::move(memory), std::move(layouts)});
}

void Attachment::End() {
  MutexLock lock(mutex_);
  ended_ = true;
  memory_.clear();
}

absl::StatusOr<UniqueFd> Attachment::OpenFence() {
  KVLOFT_ASSIGN_OR_RETURN(UniqueFd fd, CreateSealedMemory("kvloft-fence", FencePage::kSizeBytes));
  KVLOFT_ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfFile(fd.get(), FencePage::kSizeBytes));
  MutexLock lock(mutex_);
  if (fence_ == nullptr) {
    fence_fd_ = std::move(fd);
    fence_ = std::make_unique<FencePage>(std::move(mapping));
  }
  UniqueFd copy(fcntl(fence_fd_.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return ErrnoError("cannot share the fence page");
  return copy;
}

absl::StatusOr<const FencePage*> Attachment::FindFence() const {
  MutexLock lock(mutex_);
  if (fence_ == nullptr) {
    return InvalidArgument("the attachment has no fence page; call open_fence first");
  }
  return fence_.get();
}

absl::StatusOr<MemoryId> Attachment::Register(std::shared_ptr<const Registration> registration) {
  MutexLock lock(mutex_);
  if (ended_) return UnknownAttachment();
  if (memory_.size() == kMaxRegistrations) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "an attachment has at most ", kMaxRegistrations, " registrations; unregister some"));
  }
  const MemoryId id{++last_memory_id_};
  memory_[id] = std::move(registration);
  return id;
}

absl::StatusOr<std::shared_ptr<const Registration>> Attachment::Unregister(MemoryId id) {
  MutexLock lock(mutex_);
  auto node = memory_.extract(id);
  if (!node) return UnknownMemory();
  return std::move(node.mapped());
}

absl::StatusOr<std::shared_ptr<const Registration>> Attachment::FindMemory(MemoryId id) const {
  MutexLock lock(mutex_);
  const auto found = memory_.find(id);
  if (found == memory_.end()) return UnknownMemory();
  return found->second;
}

absl::Status Attachment::BeginTransfer() {
  if (++transfers_ <= FencePage::kSlots) return absl::OkStatus();
  --transfers_;
  return absl::ResourceExhaustedError(absl::StrCat("an attachment has at most ", FencePage::kSlots,
                                                   " transfers under way; wait for some"));
}

void Attachment::RecordError(const absl::Status& error) {
  MutexLock lock(mutex_);
  last_error_ = std::string(error.message().substr(0, kMaxShownBytes));
}

void Attachment::RecordPrefill(const PrefillCost& prefill) {
  MutexLock lock(mutex_);
  prefill_ = prefill;
}

absl::StatusOr<std::optional<std::string>> Attachment::RecordAudits(const Namespace& space,
                                                                    const AuditReport& report) {
  MutexLock lock(mutex_);
  const bool was_stopped = std::erase_if(stopped_namespaces_, [&](const StoppedNamespace& each) {
                             return each.id == space.id();
                           }) > 0;
  if (!report.stopped.empty() && stopped_namespaces_.size() == kMaxStoppedNamespaces) {
    return absl::ResourceExhaustedError(
        absl::StrCat("an attachment has at most ", kMaxStoppedNamespaces,
                     " stopped namespaces; report those that it has left as not stopped"));
  }
  audits_.passed += report.passed;
  audits_.failed += report.failed;
  if (report.stopped.empty()) return std::optional<std::string>();
  stopped_namespaces_.push_back(
      {space.id(), ShownText(space.spec().name), ShownText(report.stopped)});
  if (was_stopped) return std::optional<std::string>();
  const StoppedNamespace& stopped = stopped_namespaces_.back();
  return std::optional(absl::StrCat(
      "engine ", Printable(engine_.engine), " of tenant ", engine_.tenant,
      " has stopped using namespace ", stopped.name, " (", stopped.id.Hex(),
      ") because its hits failed the audit: ", stopped.reason,
      "; purge the namespace by name, find what differs between the engines that share it, and "
      "restart the engine"));
}

void Attachment::RecordEngineCache(std::optional<uint64_t> capacity_bytes) {
  MutexLock lock(mutex_);
  engine_cache_bytes_ = capacity_bytes;
}

EngineStats Attachment::Stats() const {
  MutexLock lock(mutex_);
  EngineStats stats{.info = engine_,
                    .last_error = last_error_,
                    .prefill = prefill_,
                    .audits = audits_,
                    .stopped_namespaces = stopped_namespaces_,
                    .engine_cache_bytes = engine_cache_bytes_};
  MemoryId latest{};
  for (const auto& [id, registration] : memory_) {
    if (id > latest) {
      latest = id;
      stats.copy_path = std::string(registration->memory->copy_path());
      stats.copy_path_reason = std::string(registration->memory->copy_path_reason());
    }
    for (const uint64_t size_bytes : registration->memory->region_sizes()) {
      stats.registered_bytes += size_bytes;
    }
  }
  return stats;
}

Attachments::Attachments()
    : limiter_(kMaxAttachments, "attachments", "close some clients"),
      pieces_(MemoryBudget::OfProcess().ScaledBound(kMaxPieces), "pieces in all layouts",
              "unregister some memory") {}

absl::StatusOr<AttachmentId> Attachments::Add(EngineInfo engine) {
  if (engine.engine.size() + engine.version.size() > kMaxShownBytes) {
    return InvalidArgument("engine and version take more than ", kMaxShownBytes, " bytes");
  }
  engine.ranks = std::max(engine.ranks, 1U);
  const AttachmentId id = AttachmentId::Random();
  KVLOFT_ASSIGN_OR_RETURN(FairLimiter::Permit permit, limiter_.Take(engine.tenant));
  MutexLock lock(mutex_);
  attachments_[id] =
      WithPermits(std::make_shared<Attachment>(std::move(engine), added_++), std::move(permit));
  return id;
}

absl::StatusOr<std::shared_ptr<Attachment>> Attachments::Find(AttachmentId id,
                                                              absl::string_view tenant) const {
  MutexLock lock(mutex_);
  const auto found = attachments_.find(id);
  if (found == attachments_.end() || found->second->tenant() != tenant) return UnknownAttachment();
  return found->second;
}

absl::StatusOr<FairLimiter::Permit> Attachments::ClaimPieces(
    absl::string_view tenant, const std::vector<LayoutSpec>& layouts) {
  uint64_t pieces = 0;
  for (const LayoutSpec& layout : layouts) {
    uint64_t repeats = 0;
    for (const PieceSpec& piece : layout.pieces) repeats += std::max(piece.repeat, 1U);
    pieces += std::min(repeats, Layout::kMaxPieces);  // One with more is refused for that.
  }
  return pieces_.Take(tenant, pieces);
}

void Attachments::End(AttachmentId id) {
  MutexLock lock(mutex_);
  if (const auto node = attachments_.extract(id)) node.mapped()->End();
}

void Attachments::EndAll() {
  MutexLock lock(mutex_);
  for (const auto& [id, attachment] : attachments_) attachment->End();
  attachments_.clear();
}

std::vector<EngineStats> Attachments::Stats() const {
  std::vector<std::shared_ptr<Attachment>> attachments;
  {
    MutexLock lock(mutex_);
    for (const auto& [id, attachment] : attachments_) attachments.push_back(attachment);
  }
  std::ranges::sort(attachments, {}, &Attachment::number);
  std::vector<EngineStats> stats;
  stats.reserve(attachments.size());
  for (const auto& attachment : attachments) stats.push_back(attachment->Stats());
  return stats;
}

uint64_t Attachments::TransfersOf(absl::string_view tenant) const {
  MutexLock lock(mutex_);
  uint64_t transfers = 0;
  for (const auto& [id, attachment] : attachments_) {
    if (attachment->tenant() == tenant) transfers += attachment->transfers();
  }
  return transfers;
}

}  // namespace kvloft
