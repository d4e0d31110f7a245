#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>

#include "core/errors.h"

namespace sparsetile::io {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to(std::string_view action, const std::string& path, int code) {
  fail(path, "cannot {}: {}", action, std::generic_category().message(code));
}

/// Writes and closes. Gives 0 or the first error's number.
int write_and_close(int descriptor, std::span<const std::span<const std::byte>> parts) {
  int code = 0;
  for (std::span<const std::byte> part : parts) {
    while (code == 0 && !part.empty()) {
      const ssize_t written = ::write(descriptor, part.data(), part.size());
      if (written >= 0) {
        part = part.subspan(written);
      } else if (errno != EINTR) {
        code = errno;
      }
    }
  }
  return ::close(descriptor) != 0 && code == 0 ? errno : code;
}

/// Where the bytes go once links are followed.
fs::path destination(const std::string& path) {
  std::error_code error;
  fs::path target = fs::absolute(path, error);
  if (!error) target = fs::weakly_canonical(target, error);
  if (error) fail_to("write", path, error.value());
  return target;
}

}  // namespace

InputFile::InputFile(std::string path)
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to("read", path_, errno);
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail(path_, "is {}, expected a regular file",
         S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

std::string InputFile::read(std::uint64_t offset, std::uint64_t bytes,
                            std::string_view what) const {
  if (offset > size_ || bytes > size_ - offset) {
    fail(path_, "is truncated: {} takes {} bytes from byte {}, but the file has {}", what, bytes,
         offset, size_);
  }
  std::string content(bytes, '\0');
  for (std::uint64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor_, &content[done], bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) fail(path_, "was truncated while {} was read", what);
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      fail_to("read", path_, errno);
    }
  }
  return content;
}

void check_writable(const std::string& path) {
  if (path.empty()) throw InvalidArgument("the output's path is empty");
  struct stat status {};
  if (::stat(path.c_str(), &status) == 0) {
    if (S_ISDIR(status.st_mode)) fail_to("write", path, EISDIR);
    if (::access(path.c_str(), W_OK) != 0) fail_to("write", path, errno);
    if (!S_ISREG(status.st_mode)) return;
  } else if (errno != ENOENT) {
    fail_to("write", path, errno);
  }
  if (::access(destination(path).parent_path().c_str(), W_OK | X_OK) != 0) {
    fail_to("write", path, errno);
  }
}

void replace_file(const std::string& path, std::span<const std::span<const std::byte>> parts) {
  check_writable(path);
  struct stat status {};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    const int descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
    const int code = descriptor < 0 ? errno : write_and_close(descriptor, parts);
    if (code != 0) fail_to("write", path, code);
    return;
  }

  const fs::path target = destination(path);
  const fs::path temporary =
      target.parent_path() / fmt::format(".sparsetile-{}-{:x}", ::getpid(), std::random_device()());
  const int descriptor = ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_to("write", path, errno);
  if (exists) ::fchmod(descriptor, status.st_mode & ACCESSPERMS);
  int code = write_and_close(descriptor, parts);
  if (code == 0 && ::rename(temporary.c_str(), target.c_str()) != 0) code = errno;
  if (code != 0) {
    ::unlink(temporary.c_str());
    fail_to("write", path, code);
  }
}

}  // namespace sparsetile::io
