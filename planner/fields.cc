#include "planner/fields.h"

#include <cmath>
#include <utility>

#include "common/status.h"

namespace kvloft::plan {
namespace {

// This limit keeps every product of a layer's dimensions well within 64 bits.
constexpr double kMaxCount = 1 << 24;

}  // namespace

std::string Is(const nlohmann::json& value) {
  if (value.is_structured()) return absl::StrCat("is an ", value.type_name());
  return "is " + value.dump(-1, ' ', true).substr(0, 60);
}

Fields::Fields(const Json& object, std::string prefix, absl::Status& first_error)
    : object_(object), prefix_(std::move(prefix)), first_error_(first_error) {}

const Fields::Json* Fields::Find(const std::string& name) {
  read_.insert(name);
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

uint64_t Fields::Count(Names names) {
  const std::optional<uint64_t> count = OptionalCount(names);
  if (!count) Reject(*names.begin(), "is missing or 0, and the KV size depends on it; add it");
  return count.value_or(1);
}

std::optional<uint64_t> Fields::OptionalCount(Names names) {
  std::optional<uint64_t> count;
  for (const char* name : names) {
    const Json* value = Find(name);
    if (value == nullptr || count) continue;
    const double number = value->is_number() ? value->get<double>() : -1;
    if (number < 0 || number > kMaxCount || number != std::floor(number)) {
      Reject(name, absl::StrCat(Is(*value), "; it must be a whole number up to ",
                                static_cast<uint64_t>(kMaxCount)));
    } else if (number > 0) {
      count = static_cast<uint64_t>(number);
    }
  }
  return count;
}

std::optional<bool> Fields::Switch(const char* name) {
  const Json* value = Find(name);
  if (value == nullptr) return std::nullopt;
  if (value->is_boolean()) return value->get<bool>();
  Reject(name, Is(*value) + "; it must be true or false");
  return std::nullopt;
}

std::string Fields::Text(Names names) {
  for (const char* name : names) {
    const Json* value = Find(name);
    if (value == nullptr) continue;
    if (value->is_string()) return value->get<std::string>();
    Reject(name, Is(*value) + "; it must be text");
  }
  return "";
}

std::vector<Fields::Json> Fields::List(const char* name, size_t layers) {
  const Json* value = Find(name);
  if (value == nullptr || (value->is_array() && value->empty())) return {};
  if (value->is_array() && value->size() == layers) return value->get<std::vector<Json>>();
  Reject(name, absl::StrCat("must be a list with one item for each of the ", layers, " layers"));
  return {};
}

Fields Fields::Within(const Json& object, const std::string& name) {
  if (!object.is_object()) Reject(name, Is(object) + "; it must be an object");
  return {object, absl::StrCat(prefix_, name, "."), first_error_};
}

void Fields::Reject(const std::string& name, const std::string& problem) {
  first_error_.Update(InvalidArgument(prefix_, name, " ", problem));
}

std::vector<std::string> Fields::Unread() const {
  std::vector<std::string> names;
  if (!object_.is_object()) return names;
  for (const auto& field : object_.items()) {
    const Json& value = field.value();
    if (read_.contains(field.key()) || value.empty() || value == false || value == 0) continue;
    names.push_back(field.key());
  }
  return names;
}

}  // namespace kvloft::plan
