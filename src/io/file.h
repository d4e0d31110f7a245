#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace sparsetile::io {

// Everything in this folder reports a bad file as InvalidArgument, with the path first.

/// A regular file, open for reading.
class InputFile {
 public:
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  std::uint64_t size() const { return size_; }

  /// The `bytes` bytes at `offset`, which the error calls `what` if the file ends before they do.
  std::string read(std::uint64_t offset, std::uint64_t bytes, std::string_view what) const;

 private:
  std::string path_;
  int descriptor_ = -1;
  std::uint64_t size_ = 0;
};

/// Refuses a path that `replace_file` could not write, so that no work is spent on it first.
void check_writable(const std::string& path);

/// Writes `parts` to a temporary file and renames it to `path`, so a failure leaves what was there.
/// A symbolic link is followed, and a device or pipe is written directly.
void replace_file(const std::string& path, std::span<const std::span<const std::byte>> parts);

}  // namespace sparsetile::io
