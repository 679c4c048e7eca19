// Ranks items by their last use, in constant time and with no allocation. Not thread-safe.
//
// A chain is marked tail first, so its head is always the warmer: with full attention, a chunk
// whose head is gone is worth nothing.
#pragma once

#include <cstddef>

namespace kvloft {

template <typename Item>
struct LruLink {
  Item* colder = nullptr;
  Item* warmer = nullptr;
};

// An item takes part through its member `Link`, and may be in one ranking for each such member.
template <typename Item, LruLink<Item> Item::* Link>
class Lru {
 public:
  size_t size() const { return size_; }
  Item* coldest() const { return coldest_; }
  Item* warmest() const { return warmest_; }
  bool Contains(const Item& item) const {
    return (item.*Link).warmer != nullptr || warmest_ == &item;
  }

  // Adds the item if it is absent.
  void MarkUsed(Item& item) {
    Remove(item);
    (item.*Link).colder = warmest_;
    (warmest_ != nullptr ? (warmest_->*Link).warmer : coldest_) = &item;
    warmest_ = &item;
    ++size_;
  }

  void Remove(Item& item) {
    if (!Contains(item)) return;
    LruLink<Item>& link = item.*Link;
    (link.colder != nullptr ? (link.colder->*Link).warmer : coldest_) = link.warmer;
    (link.warmer != nullptr ? (link.warmer->*Link).colder : warmest_) = link.colder;
    link = {};
    --size_;
  }

  // The coldest item that is not in use, or null. Those passed over count as used now, so that no
  // later search pays for them again.
  template <typename InUse>
  Item* Victim(InUse in_use) {
    for (size_t left = size_; left > 0; --left) {
      if (!in_use(*coldest_)) return coldest_;
      MarkUsed(*coldest_);
    }
    return nullptr;
  }

 private:
  Item* coldest_ = nullptr;
  Item* warmest_ = nullptr;
  size_t size_ = 0;
};

}  // namespace kvloft
