#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "ir/tensor.hpp"
#include "support/memory.hpp"

namespace castiron {

// Lets the variants of an engine share their packed or uploaded constants. Not thread-safe.
template <class Stored>
class WeightCache {
 public:
  // `form` tells apart the different things that `make` might make of the same bytes.
  template <class Make>
  std::shared_ptr<Stored> get(const Tensor& source, std::string_view form, const Make& make) {
    std::weak_ptr<Stored>& entry = entries_[content_hash(source.bytes()).append(form)];
    std::shared_ptr<Stored> stored = entry.lock();
    if (!stored) entry = stored = make();
    return stored;
  }

 private:
  std::map<std::string, std::weak_ptr<Stored>> entries_;
};

}  // namespace castiron
