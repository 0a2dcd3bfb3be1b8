#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace castiron {

// Keeps the most recently used entries. Not thread-safe.
template <class Key, class Item>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // The entry for `key`, made by `make()` if it is absent. It stays valid until `capacity` others are made.
  template <class Make>
  Item& get(const Key& key, const Make& make) {
    if (const auto found = positions_.find(key); found != positions_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return entries_.front().second;
    }
    entries_.emplace_front(key, make());
    positions_[key] = entries_.begin();
    if (entries_.size() > capacity_) {
      positions_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

  size_t size() const { return entries_.size(); }

  void clear() {
    positions_.clear();
    entries_.clear();
  }

 private:
  using Entries = std::list<std::pair<Key, Item>>;
  size_t capacity_;
  Entries entries_;
  std::map<Key, typename Entries::iterator> positions_;
};

}  // namespace castiron
