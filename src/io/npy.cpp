#include "io/npy.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cstring>
#include <set>

#include "core/errors.h"

namespace sparsetile::io {
namespace {

constexpr std::uint32_t kMaxNpyHeaderBytes = 1 << 20;

/// Reads the Python dictionary in a header, a token at a time.
class HeaderScanner {
 public:
  HeaderScanner(std::string_view text, std::string_view path) : rest_(text), path_(path) {}

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(fmt::format("'{}'", token));
  }

  void expect_end() {
    skip_spaces();
    if (!rest_.empty()) refuse("its end");
  }

  std::string_view string() {
    const char quote = accept("'") ? '\'' : accept("\"") ? '"' : '\0';
    const std::size_t end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) refuse("a string");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) refuse("True or False");
    return false;
  }

  std::vector<std::int64_t> shape() {
    std::vector<std::int64_t> extents;
    expect("(");
    while (!accept(")")) {
      if (extents.size() == kMaxStoredRank) refuse("no more dimensions");
      extents.push_back(extent());
      if (accept(",")) continue;
      expect(")");
      break;
    }
    return extents;
  }

 private:
  std::int64_t extent() {
    std::int64_t value = 0;
    const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (parsed.ec != std::errc() || value < 0) refuse("an extent from 0 to 2^63 - 1");
    rest_.remove_prefix(parsed.ptr - rest_.data());
    accept("L");  // Python 2 marked long integers.
    return value;
  }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail(path_, "the npy header has {}, expected {}",
         rest_.empty() ? "no more text" : fmt::format("\"{}\"", printable(rest_.substr(0, 24))),
         expected);
  }

  std::string_view rest_;
  std::string_view path_;
};

StoredType parse_type(std::string_view descr) {
  using Kind = StoredType::Kind;
  StoredType type{.label = printable(descr), .big_endian = descr.starts_with('>')};
  if (descr.find_first_of("<>|=") == 0) descr.remove_prefix(1);
  if (descr.size() != 2 || std::string_view("1248").find(descr[1]) == std::string_view::npos) {
    return type;
  }
  const int bytes = descr[1] - '0';
  if (descr[0] == 'f' && bytes > 1) type.kind = Kind::kFloat;
  if (descr[0] == 'V' && bytes == 2) type.kind = Kind::kBFloat;
  if (descr[0] == 'V' && bytes == 1) type.kind = Kind::kE4m3;
  if (descr[0] == 'i') type.kind = Kind::kSigned;
  if (descr[0] == 'u') type.kind = Kind::kUnsigned;
  if (type.kind != Kind::kOther || type.is_bool()) type.bytes = bytes;
  return type;
}

void parse_header(std::string_view text, StoredTensor& tensor) {
  const std::string& path = tensor.file->path();
  HeaderScanner scanner(text, path);
  std::set<std::string_view> missing = {"descr", "fortran_order", "shape"};
  scanner.expect("{");
  while (!scanner.accept("}")) {
    const std::string_view key = scanner.string();
    if (missing.erase(key) == 0) {
      fail(path, "the npy header has an unknown or repeated key '{}'", printable(key));
    }
    scanner.expect(":");
    if (key == "descr") {
      if (scanner.accept("[")) fail(path, "holds a structured array, expected plain numbers");
      tensor.type = parse_type(scanner.string());
    } else if (key == "fortran_order") {
      tensor.fortran_order = scanner.boolean();
    } else {
      tensor.shape = scanner.shape();
    }
    if (scanner.accept(",")) continue;
    scanner.expect("}");
    break;
  }
  scanner.expect_end();
  if (!missing.empty()) fail(path, "the npy header lacks '{}'", *missing.begin());
}

}  // namespace

StoredTensor read_npy_header(const std::shared_ptr<const InputFile>& file, std::string name) {
  const std::string version = file->read(kNpyMagic.size(), 2, "the npy version");
  const int major = static_cast<unsigned char>(version[0]);
  if (major < 1 || major > 3) fail(file->path(), "has npy version {}, expected 1, 2 or 3", major);

  const std::uint64_t length_offset = kNpyMagic.size() + version.size();
  const std::string length = file->read(length_offset, major == 1 ? 2 : 4, "the header's length");
  std::uint32_t header_bytes = 0;
  std::memcpy(&header_bytes, length.data(), length.size());
  if (header_bytes > kMaxNpyHeaderBytes) {
    fail(file->path(), "the npy header's length is {}, expected at most {}", header_bytes,
         kMaxNpyHeaderBytes);
  }

  StoredTensor tensor;
  tensor.file = file;
  tensor.name = std::move(name);
  parse_header(file->read(length_offset + length.size(), header_bytes, "the header"), tensor);
  tensor.offset = length_offset + length.size() + header_bytes;
  tensor.bytes = file->size() - tensor.offset;
  const std::uint64_t required = required_bytes(tensor);
  if (tensor.type.bytes > 0 && required != tensor.bytes) {
    fail(file->path(), "is {}: {} [{}] takes {} bytes, but {} follow the header",
         required > tensor.bytes ? "truncated" : "inconsistent", tensor.type.name(),
         fmt::join(tensor.shape, ", "), required, tensor.bytes);
  }
  return tensor;
}

}  // namespace sparsetile::io
