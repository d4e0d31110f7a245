#include "io/stored_tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/errors.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"

namespace sparsetile::io {
namespace {

static_assert(std::endian::native == std::endian::little);

using Kind = StoredType::Kind;

double decode_float(const StoredType& type, std::uint64_t bits) {
  if (type.bytes == 8) return std::bit_cast<double>(bits);
  if (type.bytes == 4) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (type.kind == Kind::kE4m3) return e4m3_to_float(bits);
  return type.kind == Kind::kBFloat ? bfloat16_to_float(bits) : float16_to_float(bits);
}

std::int64_t decode_integer(const StoredType& type, std::uint64_t bits) {
  if (type.kind == Kind::kUnsigned) {
    return std::min<std::uint64_t>(bits, std::numeric_limits<std::int64_t>::max());
  }
  const int unused = 64 - 8 * type.bytes;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

std::int64_t column_major_position(const std::vector<std::int64_t>& shape, std::int64_t element) {
  std::int64_t position = 0;
  for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) {
    position = position * *extent + element % *extent;
    element /= *extent;
  }
  return position;
}

}  // namespace

std::string StoredType::name() const {
  constexpr const char* kPrefixes[] = {"float", "bfloat", "int", "uint"};
  if (kind == Kind::kOther) return label;
  if (kind == Kind::kE4m3) return std::string(to_string(DType::kFloat8E4M3));
  return fmt::format("{}{}", kPrefixes[static_cast<int>(kind)], 8 * bytes);
}

std::optional<DType> StoredType::nearest_dtype() const {
  switch (kind) {
    case Kind::kFloat:
      return bytes == 2 ? DType::kFloat16 : DType::kFloat32;
    case Kind::kBFloat:
      return DType::kBFloat16;
    case Kind::kSigned:
      return bytes <= 4 ? DType::kInt32 : DType::kInt64;
    case Kind::kUnsigned:
      return bytes < 4 ? DType::kInt32 : DType::kInt64;
    case Kind::kE4m3:
      return DType::kFloat8E4M3;
    case Kind::kOther:
      break;
  }
  return std::nullopt;
}

std::string printable(std::string_view text) {
  constexpr std::size_t kMaxLength = 80;
  std::string shown(text.substr(0, kMaxLength));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kMaxLength ? shown + "..." : shown;
}

std::uint64_t required_bytes(const StoredTensor& tensor) {
  // Zeros are left out of the product, so an empty tensor's strides cannot overflow either.
  std::int64_t bytes = tensor.type.bytes;
  for (const std::int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) {
      fail(tensor.file->path(), "the size of tensor '{}' overflows: its shape is [{}]",
           printable(tensor.name), fmt::join(tensor.shape, ", "));
    }
  }
  return std::ranges::count(tensor.shape, 0) > 0 ? 0 : bytes;
}

LoadedTensor::LoadedTensor(const StoredTensor& stored)
    : stored_(stored), data_(stored.file->read(stored.offset, stored.bytes, stored.name)) {}

std::uint64_t LoadedTensor::bits_of(std::int64_t element) const {
  const int bytes = stored_.type.bytes;
  if (stored_.fortran_order) element = column_major_position(stored_.shape, element);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &data_[element * bytes], bytes);
  return stored_.type.big_endian ? __builtin_bswap64(bits) >> (64 - 8 * bytes) : bits;
}

std::int64_t LoadedTensor::convert(DType dtype, std::int64_t first, std::int64_t count,
                                   void* target) const {
  const StoredType& type = stored_.type;
  if (type.name() == to_string(dtype) && !type.big_endian && !stored_.fortran_order) {
    std::copy_n(&data_[first * type.bytes], count * type.bytes, static_cast<char*>(target));
    return 0;
  }
  std::int64_t overflows = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint64_t bits = bits_of(first + i);
    if (dtype == DType::kBool) {
      static_cast<bool*>(target)[i] = bits != 0;
    } else if (dtype == DType::kInt64) {
      static_cast<std::int64_t*>(target)[i] = decode_integer(type, bits);
    } else if (dtype == DType::kInt32) {
      static_cast<std::int32_t*>(target)[i] = static_cast<std::int32_t>(decode_integer(type, bits));
    } else if (size_of(dtype) == 1) {
      static_cast<std::uint8_t*>(target)[i] = static_cast<std::uint8_t>(bits);
    } else {
      const double value = decode_float(type, bits);
      store_float(target, dtype, i, static_cast<float>(value));
      overflows += std::isfinite(value) && std::isinf(load_float(target, dtype, i)) ? 1 : 0;
    }
  }
  return overflows;
}

}  // namespace sparsetile::io
