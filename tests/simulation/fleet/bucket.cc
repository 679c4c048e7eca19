#include "tests/simulation/fleet/bucket.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "server/tiers/shared/format.h"
#include "tests/simulation/machine/dice.h"

namespace kvloft::simulation {

class Bucket::Connection final : public ObjectStore {
 public:
  Connection(Bucket& bucket, const Node& node) : objects_(bucket.objects_), node_(node) {}

  absl::Status Put(const std::string& name, absl::Span<const ConstBytes> parts) override {
    std::string bytes;
    for (const ConstBytes& part : parts) {
      bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
    }
    KVLOFT_RETURN_IF_ERROR(Travel());
    if (dice.OneIn(4)) {
      objects_[name] = {bytes.substr(0, dice.Below(bytes.size())), Uptime(), /*whole=*/false};
      KVLOFT_RETURN_IF_ERROR(Travel());
    }
    objects_[name] = {std::move(bytes), Uptime()};
    return Travel();
  }

  absl::Status Get(const std::string& name, uint64_t offset_bytes,
                   absl::Span<const Bytes> parts) override {
    KVLOFT_RETURN_IF_ERROR(Travel());
    const auto found = objects_.find(name);
    if (found == objects_.end()) return absl::NotFoundError(name);
    const std::string& bytes = found->second.bytes;
    for (const Bytes& part : parts) {
      if (offset_bytes + part.size() > bytes.size()) return absl::DataLossError(name);
      std::memcpy(part.data(), bytes.data() + offset_bytes, part.size());
      offset_bytes += part.size();
    }
    return Travel();
  }

  absl::StatusOr<ObjectPage> List(const std::string& folder, const std::string& page) override {
    constexpr size_t kNamesPerPage = 64;
    KVLOFT_RETURN_IF_ERROR(Travel());
    ObjectPage listed;
    for (auto object = objects_.lower_bound(page.empty() ? folder : page);
         object != objects_.end() && object->first.starts_with(folder); ++object) {
      if (listed.names.size() == kNamesPerPage) {
        listed.next = object->first;
        break;
      }
      listed.names.push_back(object->first);
    }
    KVLOFT_RETURN_IF_ERROR(Travel());
    return listed;
  }

  absl::Status Delete(const std::string& name) override {
    KVLOFT_RETURN_IF_ERROR(Travel());
    objects_.erase(name);
    return Travel();
  }

 private:
  // One way between the node and the bucket.
  absl::Status Travel() const {
    Sleep(absl::Microseconds(dice.Below(dice.Pick({20, 200, 1000}))));
    return node_.cut_from_shared ? absl::UnavailableError("the bucket is out of reach")
                                 : absl::OkStatus();
  }

  std::map<std::string, Object>& objects_;
  const Node& node_;
};

std::unique_ptr<ObjectStore> Bucket::ConnectFrom(const Node& node) {
  return std::make_unique<Connection>(*this, node);
}

bool Bucket::Torn() const {
  return std::ranges::any_of(objects_, [](const auto& object) {
    return !object.second.whole && object.first.starts_with(kJournalFolder);
  });
}

void Bucket::Scan(absl::Duration before,
                  absl::FunctionRef<void(absl::Span<const uint64_t>)> visit) const {
  for (const auto& [name, object] : objects_) {
    if (object.written >= before) continue;
    visit({reinterpret_cast<const uint64_t*>(object.bytes.data()),
           object.bytes.size() / sizeof(uint64_t)});
  }
}

}  // namespace kvloft::simulation
