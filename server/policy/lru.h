// An intrusive LRU list: it orders items by their last use, in constant time and with no
// allocation. The coldest item is the least recently used. Not thread-safe.
//
// Callers mark a chain's chunks tail first, so that the head is evicted last. With full attention,
// a chunk is useless once the chunks before it are gone.
#pragma once

#include <cstddef>

namespace kvloft {

template <typename Item>
struct LruLink {
  Item* colder = nullptr;
  Item* warmer = nullptr;
};

// The list links items through their member `Link`. An item can be in one list for each such
// member.
template <typename Item, LruLink<Item> Item::* Link>
class Lru {
 public:
  size_t size() const { return size_; }
  Item* coldest() const { return coldest_; }
  Item* warmest() const { return warmest_; }
  bool Contains(const Item& item) const {
    return (item.*Link).warmer != nullptr || warmest_ == &item;
  }

  // Makes the item the warmest, and adds it if it is absent.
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

  // Returns the coldest item that is not in use, or null. Skipped items are marked as used, so that
  // the next search does not scan them again.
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
