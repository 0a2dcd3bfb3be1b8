#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace castiron {

// Uninitialised host memory, aligned to a cache line.
std::shared_ptr<std::byte> allocate_bytes(int64_t size);

// A 128-bit hash of the bytes, in hexadecimal.
std::string content_hash(std::span<const std::byte> bytes);

// A block that grows on demand. Growing discards its contents.
class Scratch {
 public:
  std::byte* reserve(int64_t size) {
    if (size > size_ || !bytes_) {
      bytes_.reset();  // first, so that the old block and the new never add up
      bytes_ = allocate_bytes(size);
      size_ = size;
    }
    return bytes_.get();
  }
  std::byte* data() const { return bytes_.get(); }

 private:
  std::shared_ptr<std::byte> bytes_;
  int64_t size_ = 0;
};

}  // namespace castiron
