// An entry is the hash of its content, then the content.
#include "support/disk_cache.hpp"

#include <fstream>
#include <iterator>
#include <random>

#include "support/log.hpp"
#include "support/memory.hpp"

namespace castiron {
namespace {

std::string hash_of(std::string_view bytes) { return content_hash(std::as_bytes(std::span(bytes))); }

}  // namespace

std::optional<std::string> DiskCache::read(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  std::ifstream file(folder_ / hash_of(key), std::ios::binary);
  std::string checksum;
  if (!std::getline(file, checksum)) return std::nullopt;
  std::string content{std::istreambuf_iterator<char>(file), {}};
  return checksum == hash_of(content) ? std::optional(std::move(content)) : std::nullopt;
}

void DiskCache::write(std::string_view key, std::string_view content) const {
  if (folder_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  const std::filesystem::path draft = folder_ / text("{}.{}", hash_of(key), std::random_device()());
  std::ofstream(draft, std::ios::binary) << hash_of(content) << '\n' << content;
  std::filesystem::rename(draft, folder_ / hash_of(key), error);
  if (!error) return;
  log_message(LogLevel::Debug, "cannot write to the cache {}: {}", folder_.string(), error.message());
  std::filesystem::remove(draft, error);
}

}  // namespace castiron
