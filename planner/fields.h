// Reads the fields of one object in a model's config.json. On a bad field it records the first
// error and continues with a harmless value, so the caller needs to check only once, at the end.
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
  // Alternative names of one field. The first is the usual one.
  using Names = std::initializer_list<const char*>;

  // Errors put `prefix`, such as "text_config.", before each name.
  Fields(const Json& object, std::string prefix, absl::Status& first_error);

  // A null value counts as absent, here and below.
  const Json* Find(const std::string& name);
  // Reads a required positive whole number.
  uint64_t Count(Names names);
  // A value of 0 counts as absent.
  std::optional<uint64_t> OptionalCount(Names names);
  std::optional<bool> Switch(const char* name);
  std::string Text(Names names);
  // Returns an empty list if the field is absent. Otherwise it must have one item for each layer.
  std::vector<Json> List(const char* name, size_t layers);
  // Returns a reader for `object`, which is nested in this one under `name`.
  Fields Within(const Json& object, const std::string& name);

  // Records an error, whose message is the name followed by `problem`.
  void Reject(const std::string& name, const std::string& problem);
  // Returns the fields that have not been read, except those that are null, false, 0 or empty.
  std::vector<std::string> Unread() const;

 private:
  const Json& object_;
  const std::string prefix_;
  absl::Status& first_error_;
  std::set<std::string> read_;
};

// Returns "is <value>" for an error message, with a long value truncated.
std::string Is(const nlohmann::json& value);

}  // namespace kvloft::plan
