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
    keep_latest(capacity_);
    return entries_.front().second;
  }

  void keep_latest(size_t count) {
    for (; entries_.size() > count; entries_.pop_back()) positions_.erase(entries_.back().first);
  }

  // Visits all but the `count` latest.
  template <class Visit>
  void for_each_beyond(size_t count, const Visit& visit) {
    auto entry = entries_.rbegin();
    for (size_t left = entries_.size(); left > count; --left) visit((entry++)->second);
  }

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
