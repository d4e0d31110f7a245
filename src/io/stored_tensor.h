#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"
#include "sparsetile/tensor.h"

namespace sparsetile::io {

/// NumPy's own limit. An operation takes fewer, but a file may hold tensors that it does not use.
inline constexpr std::size_t kMaxStoredRank = 64;

struct StoredType {
  enum class Kind : std::uint8_t { kFloat, kBFloat, kSigned, kUnsigned, kE4m3, kOther };

  Kind kind = Kind::kOther;
  /// 0 where the size is unknown or no whole number of bytes.
  int bytes = 0;
  /// The file's own word for the type.
  std::string label;
  bool big_endian = false;

  bool is_floating() const {
    return kind == Kind::kFloat || kind == Kind::kBFloat || kind == Kind::kE4m3;
  }
  bool is_integer() const { return kind == Kind::kSigned || kind == Kind::kUnsigned; }
  bool is_bool() const { return label == "|b1" || label == "BOOL"; }
  /// Such as "float64".
  std::string name() const;
  /// The library's type that holds these values, or comes closest. Nothing for kOther.
  std::optional<DType> nearest_dtype() const;
};

/// Where a tensor lies in a file whose header has been checked. Its data has not been read.
struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  std::string name;
  StoredType type;
  std::vector<std::int64_t> shape;
  bool fortran_order = false;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Text from a file, made fit for a message: short, and in printable ASCII.
std::string printable(std::string_view text);

/// The bytes that the shape and type take. Throws when 63 bits do not count them.
std::uint64_t required_bytes(const StoredTensor& tensor);

/// A stored tensor's data, read into memory.
class LoadedTensor {
 public:
  explicit LoadedTensor(const StoredTensor& stored);

  /// Writes `count` elements from `first` on, in row-major order, as `dtype`: a floating type for
  /// floating data, and for integers `nearest_dtype`. uint64 saturates. A one-byte `dtype` takes
  /// one-byte data as it is. Returns how many finite values became infinite.
  std::int64_t convert(DType dtype, std::int64_t first, std::int64_t count, void* target) const;

 private:
  std::uint64_t bits_of(std::int64_t element) const;

  StoredTensor stored_;
  std::string data_;
};

}  // namespace sparsetile::io
