#include "support/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "support/error.hpp"

namespace castiron {
namespace {

int64_t modified_at(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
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
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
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

}  // namespace castiron
