#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace castiron {

// Files named by the hash of a key. A damaged entry is a miss, and a folder that cannot be written is no
// error.
class DiskCache {
 public:
  // With an empty path it holds nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> read(std::string_view key) const;
  void write(std::string_view key, std::string_view content) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace castiron
