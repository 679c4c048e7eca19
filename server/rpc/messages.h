// Converts the messages of kvloft.proto into the cache's own types. These functions reject only
// what those types cannot represent, and the cache validates the rest. Any thread may call them.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kvloft/v1/kvloft.pb.h"
#include "server/cache/model/requests.h"
#include "server/transfer/layout.h"

namespace kvloft {

absl::StatusOr<AttachmentId> ReadAttachmentId(absl::string_view field);
absl::StatusOr<NamespaceId> ReadNamespaceId(absl::string_view field);
absl::StatusOr<LeaseId> ReadLeaseId(absl::string_view field);

EngineInfo ReadEngine(const v1::AttachRequest& request);
NamespaceSpec ReadNamespace(const v1::OpenNamespaceRequest& request);
std::vector<LayoutSpec> ReadLayouts(const v1::RegisterMemoryRequest& request);
absl::StatusOr<LookupParams> ReadLookup(const v1::LookupRequest& request);
// `time_left` is the time until the call's deadline.
absl::StatusOr<LoadParams> ReadLoad(const v1::LoadRequest& request, absl::Duration time_left);
absl::StatusOr<StoreParams> ReadStore(const v1::StoreRequest& request);
absl::StatusOr<PinParams> ReadPin(const v1::PinChunksRequest& request);
absl::StatusOr<UnpinParams> ReadUnpin(const v1::UnpinChunksRequest& request);
absl::StatusOr<AuditReport> ReadAudits(const v1::ReportAuditsRequest& request);
absl::StatusOr<EngineCacheReport> ReadEngineCache(const v1::ReportEngineCacheRequest& request);

// Returns how long a load may run if its reply, with a partial count, is to arrive within
// `time_left`.
absl::Duration LoadTimeout(absl::Duration time_left);

}  // namespace kvloft
