#include "support/file_snapshot.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "support/arithmetic.hpp"
#include "support/cancel.hpp"
#include "support/log.hpp"
#include "support/mapped_pages.hpp"
#include "support/memory.hpp"
#include "support/spill.hpp"
#include "support/thread_pool.hpp"

namespace castiron {
namespace {

// It stays in L2 between being read, hashed and written.
constexpr int64_t piece_size = 256 << 10;
constexpr int64_t span_size = 128 * piece_size;  // one thread's task
constexpr int most_threads = 8;

struct Mappings {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> starts;  // by end
};

// Never destroyed, since a snapshot may outlive any static.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

// 0 if no snapshot is mapped there.
uintptr_t end_of_mapping(uintptr_t address) {
  const std::lock_guard lock(mappings().mutex);
  const auto mapping = mappings().starts.upper_bound(address);
  return mapping != mappings().starts.end() && address >= mapping->second ? mapping->first : 0;
}

// A digest of the pieces of one span that are not all zeros. It calls take(offset, bytes) for each, and gives
// nothing if that returns false.
template <class Take>
std::optional<std::string> read_span(const InputFile& file, int64_t span, const Take& take) {
  std::string digest;
  const int64_t end = std::min((span + 1) * span_size, file.size());
  for (int64_t offset = span * span_size; (offset = file.skip_hole(offset)) < end; offset += piece_size) {
    check_cancelled();
    offset -= offset % piece_size;
    const std::string piece = file.read(offset, piece_size);
    if (piece.find_first_not_of('\0') == std::string::npos) continue;
    if (!take(offset, piece)) return std::nullopt;
    digest += std::to_string(offset) + content_hash(std::as_bytes(std::span(piece)));
  }
  return digest;
}

// The same for the whole file, on several threads. A ModelError unless the pieces are all of one version of
// it.
template <class Take>
bool copy_pieces(const InputFile& file, const std::string& path, const Take& take) {
  Team team(std::min(available_cores(), most_threads));
  std::vector<std::optional<std::string>> digests(
      std::max<int64_t>(ceil_quotient(file.size(), span_size), 1));
  team.for_each(std::ssize(digests),
                [&](int64_t span, int /*member*/) { digests[span] = read_span(file, span, take); });
  const bool is_whole = std::ranges::count(digests, std::optional<std::string>()) == 0;
  if (is_whole && file.is_fresh()) {
    team.for_each(std::ssize(digests), [&](int64_t span, int /*member*/) {
      if (read_span(file, span, [](int64_t, const std::string&) { return true; }) != digests[span])
        fail_on_change(path);
    });
  }
  file.check_unchanged();
  return is_whole;
}

class TemporaryFile {
 public:
  explicit TemporaryFile(const std::string& folder) {
    std::string name = folder + "/castiron-XXXXXX";
    descriptor = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor >= 0) unlink(name.c_str());
  }
  ~TemporaryFile() {
    if (descriptor >= 0) close(descriptor);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  // False unless it is on a disk, and leaves as much room there as it takes.
  bool reserve(uint64_t size) const {
    struct statfs disk {};
    rlimit limit{};  // passing it would raise SIGXFSZ
    return fstatfs(descriptor, &disk) == 0 && disk.f_type != TMPFS_MAGIC &&
           disk.f_bavail * disk.f_bsize / 2 >= size && getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           limit.rlim_cur >= size && ftruncate(descriptor, static_cast<off_t>(size)) == 0;
  }

  int descriptor;
};

// `fill` is given a function that writes a piece at an offset. Null if the folder will not take it all.
// Spans are dealt out to several files, since a file takes one write at a time.
template <class Fill>
std::shared_ptr<const std::byte> map_in_folder(const std::string& folder, int64_t size, const Fill& fill) {
  std::deque<TemporaryFile> stripes;
  while (std::ssize(stripes) < std::min<int64_t>(ceil_quotient(size, span_size), most_threads)) {
    if (!stripes.emplace_back(folder).reserve(size)) return nullptr;
  }
  const auto file_at = [&](int64_t offset) { return stripes[offset / span_size % most_threads].descriptor; };
  const auto write = [&](int64_t offset, std::string_view piece) {
    while (!piece.empty()) {
      const int64_t count = std::min(std::ssize(piece), span_size - offset % span_size);
      if (pwrite(file_at(offset), piece.data(), count, offset) != count) return false;
      piece.remove_prefix(count);
      offset += count;
    }
    return true;
  };
  if (!fill(write)) return nullptr;
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file_at(0), 0);
  if (address == MAP_FAILED) return nullptr;
  for (int64_t at = span_size; at < size; at += span_size) {
    if (mmap(static_cast<std::byte*>(address) + at, std::min(span_size, size - at), PROT_READ,
             MAP_PRIVATE | MAP_FIXED, file_at(at), at) == MAP_FAILED) {
      munmap(address, size);
      return nullptr;
    }
  }
  const uintptr_t end = reinterpret_cast<uintptr_t>(address) + size;
  std::shared_ptr<const std::byte> bytes(static_cast<const std::byte*>(address), [=](const std::byte*) {
    const std::lock_guard lock(mappings().mutex);
    mappings().starts.erase(end);
    munmap(address, size);
  });
  const std::lock_guard lock(mappings().mutex);
  mappings().starts[end] = end - size;
  return bytes;
}

template <class Fill>
std::shared_ptr<const std::byte> map_on_disk(int64_t size, const Fill& fill) {
  for (const char* folder : std::initializer_list<const char*>{std::getenv("TMPDIR"), "/tmp", "/var/tmp"}) {
    if (folder == nullptr || *folder == '\0') continue;
    if (auto bytes = map_in_folder(folder, size, fill)) return bytes;
  }
  return nullptr;
}

std::shared_ptr<const std::byte> copy_of(const InputFile& file, const std::string& path) {
  if (file.size() > piece_size) {
    const auto fill = [&](const auto& write) { return copy_pieces(file, path, write); };
    if (auto bytes = map_on_disk(file.size(), fill)) return bytes;
    log_message(LogLevel::Info, "no temporary folder on a disk has room for {}, so it stays in memory",
                quote(path));
  }
  const std::shared_ptr<std::byte> bytes = allocate_bytes(file.size());
  std::memset(bytes.get(), 0, file.size());
  copy_pieces(file, path, [&](int64_t offset, const std::string& piece) {
    std::ranges::copy(std::as_bytes(std::span(piece)), bytes.get() + offset);
    return true;
  });
  return bytes;
}

}  // namespace

FileSnapshot::FileSnapshot(const std::string& path) {
  const InputFile file(path);
  version_ = file.version();
  // The process may change its working directory later.
  std::error_code error;
  path_ = std::filesystem::canonical(path, error);
  if (error) path_ = path;
  bytes_ = copy_of(file, path);
}

bool FileSnapshot::came_from(const std::string& path) const {
  std::error_code error;
  return version_at(path) == version_ || std::filesystem::equivalent(path, path_, error);
}

void FileSnapshot::check_current() const {
  if (version_at(path_) != version_) fail_on_change(path_);
}

void FileSnapshot::release_pages() const { release_mapped_pages(bytes_.get(), version_.size); }

std::vector<std::shared_ptr<const std::byte>> spill(std::span<const std::span<const std::byte>> parts) {
  std::vector<int64_t> offsets = {0};
  for (const auto part : parts) offsets.push_back(offsets.back() + round_up(std::ssize(part), 64));
  const auto fill = [&](const auto& write) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const std::string_view part(reinterpret_cast<const char*>(parts[i].data()), parts[i].size());
      for (int64_t at = 0; at < std::ssize(part); at += span_size) {
        check_cancelled();
        if (!write(offsets[i] + at, part.substr(at, span_size))) return false;
      }
    }
    return true;
  };
  // Kernels may read a vector's length past the end of a tensor.
  const std::shared_ptr<const std::byte> whole =
      parts.empty() ? nullptr : map_on_disk(offsets.back() + 64, fill);
  std::vector<std::shared_ptr<const std::byte>> copies;
  for (size_t i = 0; whole && i < parts.size(); ++i) copies.emplace_back(whole, whole.get() + offsets[i]);
  return copies;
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
