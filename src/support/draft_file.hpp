#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace castiron {

// A file that takes its name only once it is whole and on the disk. Until then, any file of that name stays.
// Where the file system allows, the draft has no name at all, so that a kill leaves nothing behind.
class DraftFile {
 public:
  explicit DraftFile(std::string path);
  ~DraftFile();
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;

  void append(std::span<const std::byte> bytes);
  void publish();

 private:
  void check(bool succeeded) const;

  std::string path_;
  std::filesystem::path target_;  // with links followed
  std::filesystem::path draft_;
  int descriptor_ = -1;
  bool is_named_ = false;
};

}  // namespace castiron
