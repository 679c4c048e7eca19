// Resolves one HOST:PORT again and again on a detached thread. Any thread may call it, and no call
// waits for DNS, not even the destructor.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace kvloft {

class Resolver {
 public:
  // Each is IP:PORT, with an IPv6 address in brackets.
  using Addresses = absl::StatusOr<std::set<std::string>>;

  explicit Resolver(const std::string& target);
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  ~Resolver();

  // Empty if the host is an IP address.
  const std::string& dns_name() const { return dns_name_; }
  // Returns nothing before the first answer. While DNS itself is failing, the last answer stands.
  std::optional<Addresses> Current() const;

 private:
  struct Shared;

  std::string dns_name_;
  const std::shared_ptr<Shared> shared_;
};

}  // namespace kvloft
