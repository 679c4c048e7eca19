// Reads the fields of one object in a config.json. It keeps the first fault and goes on with a
// harmless value, so that a reader needs to check only once, at its end.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace kvloft::plan {

class Fields {
 public:
  using Json = nlohmann::json;
  // Spellings of one field. The first is the usual one.
  using Names = std::initializer_list<const char*>;

  // `prefix` comes before each name in an error, such as "text_config.".
  Fields(const Json& object, std::string prefix, absl::Status& first_error);

  // Null counts as absent, here and below.
  const Json* Find(const std::string& name);
  // From 1.
  uint64_t Count(Names names);
  // 0 counts as absent.
  std::optional<uint64_t> OptionalCount(Names names);
  std::optional<bool> Switch(const char* name);
  std::string Text(Names names);
  // Empty if it is absent. Anything but one item for each layer is a fault.
  std::vector<Json> List(const char* name, size_t layers);
  // The fields of `object`, which lies within this one under `name`.
  Fields Within(const Json& object, const std::string& name);

  // The message is the name, and then `problem`.
  void Reject(const std::string& name, const std::string& problem);
  // The fields that nobody has asked for, without those that are null, false, 0 or empty.
  std::vector<std::string> Unread() const;

 private:
  const Json& object_;
  const std::string prefix_;
  absl::Status& first_error_;
  std::set<std::string> read_;
};

// "is <the value>", cut short.
std::string Is(const nlohmann::json& value);

}  // namespace kvloft::plan
