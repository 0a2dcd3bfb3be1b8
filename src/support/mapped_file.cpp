#include "support/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "support/error.hpp"
#include "support/mapped_pages.hpp"

namespace castiron {
namespace {

int64_t modified_at(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

struct Mappings {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> starts;  // by end
};

// Never destroyed, since a file may outlive any static.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

// 0 if no file is mapped there.
uintptr_t end_of_mapping(uintptr_t address) {
  const std::lock_guard lock(mappings().mutex);
  const auto mapping = mappings().starts.upper_bound(address);
  return mapping != mappings().starts.end() && address >= mapping->second ? mapping->first : 0;
}

}  // namespace

MappedFile::MappedFile(std::string path) : path_(std::move(path)) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    fail(Fault::Model, "cannot open {}: {}. Check the path.", quote(path_), std::strerror(errno));
  }
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  size_ = regular ? status.st_size : 0;
  if (size_ > 0) address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (!regular) fail(Fault::Model, "{} is not a regular file. Name the model file itself.", quote(path_));
  if (address_ == MAP_FAILED) fail(Fault::Model, "cannot map {}: {}", quote(path_), std::strerror(cause));
  inode_ = status.st_ino;
  modified_ = modified_at(status);
  // The process may change its working directory before the next check.
  const std::unique_ptr<char, void (*)(void*)> absolute(realpath(path_.c_str(), nullptr), std::free);
  if (absolute) path_ = absolute.get();
  if (address_ == nullptr) return;
  const auto start = reinterpret_cast<uintptr_t>(address_);
  const std::lock_guard lock(mappings().mutex);
  mappings().starts[start + size_] = start;
}

MappedFile::~MappedFile() {
  if (address_ == nullptr) return;
  const std::lock_guard lock(mappings().mutex);
  mappings().starts.erase(reinterpret_cast<uintptr_t>(address_) + size_);
  munmap(address_, size_);
}

void MappedFile::check_unchanged() const {
  struct stat status {};
  if (stat(path_.c_str(), &status) != 0 || status.st_ino != inode_) return;
  if (static_cast<size_t>(status.st_size) != size_ || modified_at(status) != modified_) {
    fail(Fault::Model,
         "{} has changed since the engine was compiled, and these inputs need another variant of it. "
         "Compile the model again.",
         quote(path_));
  }
}

void MappedFile::release_pages() const {
  if (address_ != nullptr) madvise(address_, size_, MADV_DONTNEED);
}

bool is_mapped(const void* address) { return end_of_mapping(reinterpret_cast<uintptr_t>(address)) != 0; }

void release_mapped_pages(const void* first, int64_t size) {
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  if (size < 1 << 16) return;  // not worth a system call
  const auto address = reinterpret_cast<uintptr_t>(first);
  const uintptr_t start = address / page * page;
  const uintptr_t end = std::min(address + size, end_of_mapping(address));
  if (end != 0) madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
}

}  // namespace castiron
