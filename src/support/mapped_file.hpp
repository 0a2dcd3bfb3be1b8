#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace castiron {

// A file mapped read-only. Its bytes may be read only while check_unchanged() passes.
class MappedFile {
 public:
  explicit MappedFile(std::string path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(address_), size_}; }

  // A ModelError if the file was rewritten in place. Deleting it, or renaming another over it, is harmless.
  void check_unchanged() const;

  // Gives the resident pages back; they are read again if touched.
  void release_pages() const;

 private:
  std::string path_;
  void* address_ = nullptr;
  size_t size_ = 0;
  uint64_t inode_ = 0;
  int64_t modified_ = 0;
};

}  // namespace castiron
