#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

namespace sparsetile::gpu {

/// What the compiler makes of one variant.
struct KernelImage {
  std::string cubin;
  std::string log;

  friend bool operator==(const KernelImage&, const KernelImage&) = default;
};

/// A 128-bit hash of the parts and of where each ends, in hexadecimal.
std::string digest(std::span<const std::string_view> parts);

/// SPARSETILE_CACHE_DIR, or else sparsetile/ in the user's cache folder. Empty without a home.
std::filesystem::path cache_folder();

/// Compiled kernels, one file each. Any number of threads and processes may share a folder.
class DiskCache {
 public:
  /// With an empty path, nothing is kept.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Nothing, if the entry is absent, unreadable or damaged.
  std::optional<KernelImage> load(std::string_view key) const;

  /// Replaces the entry in one step, or says why it could not.
  std::error_code store(std::string_view key, const KernelImage& image) const;

 private:
  std::filesystem::path entry_path(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace sparsetile::gpu
