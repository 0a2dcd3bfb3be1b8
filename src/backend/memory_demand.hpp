#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace castiron {

// Tells a runner when to give its memory back: when that is large, and far more than any two of its latest
// runs have needed. So one huge request leaves nothing behind, and steady traffic never allocates.
class MemoryDemand {
 public:
  // A runner keeps as much as it has been prepared for.
  int64_t prepared() const { return prepared_; }
  void note_prepared(int64_t bytes) { prepared_ = std::max(prepared_, bytes); }

  // Call it after each run.
  bool should_release(int64_t bytes) {
    constexpr int64_t large = int64_t{256} << 20;
    latest_[runs_++ % latest_.size()] = bytes;
    held_ = std::max(held_, bytes);
    if (held_ <= std::max(large, prepared_)) return false;
    if (std::ranges::count_if(latest_, [&](int64_t needed) { return needed > held_ / 4; }) >= 2) return false;
    held_ = 0;
    return true;
  }

 private:
  std::array<int64_t, 16> latest_{};
  size_t runs_ = 0;
  int64_t held_ = 0;
  int64_t prepared_ = 0;
};

}  // namespace castiron
