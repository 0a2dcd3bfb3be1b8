// An entry is the hash of its key and content, then the content. Its time is when it was last used.
#include "support/disk_cache.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "support/log.hpp"
#include "support/memory.hpp"

namespace castiron {
namespace {

namespace fs = std::filesystem;

std::string hash_of(std::string_view bytes) { return content_hash(std::as_bytes(std::span(bytes))); }

std::string checksum_of(const std::string& name, std::string_view content) {
  return hash_of(name + hash_of(content));
}

uint64_t size_bound() {
  uint64_t bytes = uint64_t{1} << 30;
  if (const char* given = std::getenv("CASTIRON_CACHE_BYTES"))
    std::from_chars(given, given + std::string_view(given).size(), bytes);
  return bytes;
}

// An entry or the draft of one. The folder may hold other files, which are not ours to remove.
bool is_ours(const std::string& name) {
  constexpr size_t digits = 32;
  const size_t end = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
  return end == digits && (name.size() == digits || name.substr(digits).starts_with(".draft"));
}

// Removes the least recently used entries until the rest fit.
void trim(const fs::path& folder, uint64_t bound) {
  struct Entry {
    fs::file_time_type used;
    uint64_t size;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end; file.increment(error)) {
    std::error_code gone;
    if (!is_ours(file->path().filename().string())) continue;
    Entry entry{file->last_write_time(gone), file->file_size(gone), file->path()};
    if (!gone) entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, std::greater(), &Entry::used);
  uint64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.size;
    if (total > bound) fs::remove(entry.path, error);
  }
}

}  // namespace

std::optional<std::string> DiskCache::read(std::string_view key) const {
  const std::string name = hash_of(key);
  const fs::path path = folder_ / name;
  std::error_code error;
  if (folder_.empty() || fs::file_size(path, error) > size_bound() || error) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  std::string checksum;
  std::ostringstream rest;
  if (!std::getline(file, checksum)) return std::nullopt;
  rest << file.rdbuf();
  std::string content = std::move(rest).str();
  if (checksum != checksum_of(name, content)) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return content;
}

void DiskCache::write(std::string_view key, std::string_view content) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  const std::string name = hash_of(key);
  const fs::path draft = folder_ / text("{}.draft{}", name, std::random_device()());
  std::ofstream(draft, std::ios::binary) << checksum_of(name, content) << '\n' << content;
  fs::rename(draft, folder_ / name, error);
  if (error) {
    log_message(LogLevel::Debug, "cannot write to the cache {}: {}", folder_.string(), error.message());
    fs::remove(draft, error);
    return;
  }
  // Listing the folder is slow, so a process does it at its first write, and then for each sixteenth of the
  // bound.
  static std::atomic<uint64_t> written = UINT64_MAX / 2;
  const uint64_t bound = size_bound();
  if ((written += content.size()) < bound / 16) return;
  written = 0;
  trim(folder_, bound - bound / 16);
}

}  // namespace castiron
