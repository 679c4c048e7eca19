// Keeps the memory of a read or a write from being freed or reused. A tier that hangs may touch
// that memory long after its caller has timed out, so whoever waits for the tier holds one of
// these.
#pragma once

#include <memory>
#include <utility>

namespace kvloft {

class PagesOwner {
 public:
  PagesOwner() = default;
  // The pages stay valid for as long as `holder` exists, as they do with a Pin or a buffer.
  template <typename Holder>
  explicit PagesOwner(std::shared_ptr<Holder> holder) : holder_(std::move(holder)) {}

  void Reset() { holder_ = nullptr; }

 private:
  std::shared_ptr<const void> holder_;
};

}  // namespace kvloft
