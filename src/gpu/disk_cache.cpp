#include "gpu/disk_cache.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>

// An entry is: checksum, log, a zero byte, cubin. The checksum also covers the key, so a file
// under another entry's name is refused.

namespace sparsetile::gpu {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestBytes = 32;
constexpr std::uintmax_t kMaxEntryBytes = std::uintmax_t{1} << 28;

std::string checksum(std::string_view key, std::string_view body) {
  return digest(std::array{key, body});
}

fs::path path_from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? fs::path() : fs::path(value);
}

std::error_code write_new_file(const fs::path& path, std::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), "wbxe");
  if (file == nullptr) {
    return {errno, std::generic_category()};
  }
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  const bool closed = std::fclose(file) == 0;
  return written && closed ? std::error_code() : std::error_code(errno, std::generic_category());
}

}  // namespace

std::string digest(std::span<const std::string_view> parts) {
  std::string joined;
  for (const std::string_view part : parts) {
    joined += fmt::format("{}:{}", part.size(), part);
  }
  const XXH128_hash_t hash = XXH3_128bits(joined.data(), joined.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

fs::path cache_folder() {
  if (fs::path named = path_from_environment("SPARSETILE_CACHE_DIR"); !named.empty()) {
    return named;
  }
  if (const fs::path base = path_from_environment("XDG_CACHE_HOME"); base.is_absolute()) {
    return base / "sparsetile";
  }
  const fs::path home = path_from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "sparsetile";
}

fs::path DiskCache::entry_path(std::string_view key) const {
  return folder_ / fmt::format("{}.kernel", key);
}

std::optional<KernelImage> DiskCache::load(std::string_view key) const {
  const fs::path path = entry_path(key);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (folder_.empty() || error || size <= kDigestBytes || size > kMaxEntryBytes) {
    return std::nullopt;
  }
  std::string entry(size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), static_cast<std::streamsize>(size));

  const std::string_view body = std::string_view(entry).substr(kDigestBytes);
  const std::size_t log_end = body.find('\0');
  if (log_end == std::string_view::npos || !entry.starts_with(checksum(key, body))) {
    return std::nullopt;
  }
  return KernelImage{.cubin = std::string(body.substr(log_end + 1)),
                     .log = std::string(body.substr(0, log_end))};
}

std::error_code DiskCache::store(std::string_view key, const KernelImage& image) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) {
    return error;
  }
  // Process ids repeat among containers that share a folder, so the name is random.
  std::random_device random;
  const fs::path draft = folder_ / fmt::format("{}.{:08x}{:08x}.tmp", key, random(), random());
  const std::string body = image.log + '\0' + image.cubin;
  error = write_new_file(draft, checksum(key, body) + body);
  if (!error) {
    fs::rename(draft, entry_path(key), error);
  }
  if (error) {
    std::error_code ignored;
    fs::remove(draft, ignored);
  }
  return error;
}

}  // namespace sparsetile::gpu
