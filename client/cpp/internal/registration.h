// Holds a rank's memory regions, layouts and descriptors, so that they can be registered again
// after the daemon restarts. Any thread may call it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/internal/session.h"
#include "client/cpp/options.h"

namespace kvloft::client::internal {

// The ids under which one session knows the memory, and that session's fence page.
struct Binding {
  std::string attachment;
  uint64_t memory = 0;
  std::shared_ptr<Fence> fence;
};

class Registration {
 public:
  static absl::StatusOr<std::shared_ptr<Registration>> Create(
      std::shared_ptr<const OpenedNamespace> opened, const std::vector<Region>& regions,
      const std::vector<Layout>& layouts, absl::Duration timeout);

  Registration(std::shared_ptr<const OpenedNamespace> opened, absl::Duration timeout)
      : namespace_(std::move(opened)), timeout_(timeout) {}
  // Unregisters without waiting.
  ~Registration();

  const std::string& namespace_id() const { return namespace_->id; }

  // Returns nothing unless the memory is registered in `session`. It does not block.
  std::optional<Binding> FindBinding(const std::shared_ptr<Session>& session);
  // Registers the memory in `session` if necessary. Only one thread may call it at a time.
  absl::StatusOr<Binding> Bind(const std::shared_ptr<Session>& session, Deadline deadline);
  // Unregisters the memory and closes the descriptors. Bind fails afterwards.
  absl::Status Unregister(Deadline deadline);

 private:
  absl::Status AddHostRegion(const HostRegion& host, std::vector<int>& callers_descriptors);
  absl::Status AddVmmRegion(const CudaVmmRegion& vmm, std::vector<int>& callers_descriptors);
  absl::Status AddDescriptor(int fd, std::vector<int>& callers_descriptors);

  const std::shared_ptr<const OpenedNamespace> namespace_;
  const absl::Duration timeout_;
  v1::RegisterMemoryRequest request_;
  Mutex mutex_{LockRank::kClientRegistration};
  // Unregister sets it to null, because an open descriptor keeps GPU memory allocated.
  std::shared_ptr<std::vector<UniqueFd>> descriptors_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<std::vector<UniqueFd>>();
  std::weak_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
  Binding binding_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft::client::internal
