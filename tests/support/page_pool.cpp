#include "support/page_pool.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "support/accuracy.h"
#include "support/array.h"
#include "support/stream.h"

namespace sparsetile::test {
namespace {

constexpr int kLargestCode = 126;

/// By definition: a sign, four exponent bits with bias 7, and three fraction bits.
const std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8;
    const float fraction = static_cast<float>(code % 8) / 8;
    values[code] =
        exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
    if (code > kLargestCode) values[code] = kNaN;
    values[code + 128] = -values[code];
  }
  return values;
}();

unsigned char nearest_code(double value) {
  const double magnitude = std::abs(value);
  const auto* first = kE4m3Values.begin();
  auto code = std::upper_bound(first, first + kLargestCode, magnitude) - first - 1;
  const double middle = (double{kE4m3Values[code]} + kE4m3Values[code + 1]) / 2;
  if (magnitude > middle || (magnitude == middle && code % 2 == 1)) ++code;
  return code + (std::signbit(value) ? 128 : 0);
}

double largest_magnitude(std::span<const float> values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

double writer_scale(std::span<const float> values) {
  return std::exp2(std::ceil(std::log2(std::max(largest_magnitude(values) / 448, 1e-4))));
}

}  // namespace

std::string to_string(const PoolShape& shape) {
  return fmt::format("format {}, {}, D {}, pages of {}, placement {}, rank {}",
                     static_cast<int>(shape.format), to_string(shape.dtype), shape.width,
                     shape.page_size, static_cast<int>(shape.placement), shape.rank);
}

PagePool::PagePool(const PoolShape& shape, std::int64_t pages)
    : shape_(shape), pages_(pages), page_stride_(shape.page_size * token_bytes()) {
  const std::int64_t page = page_stride_;
  const int element = shape.format == PageFormat::kPlain ? size_of(shape.dtype) : 1;
  if (shape.placement == Placement::kPadded) page_stride_ = round_up<std::int64_t>(page + 1, 576);
  if (shape.placement == Placement::kMisaligned) {
    origin_ = element;
    page_stride_ += 3 * element;
  }
  // The memory ends where the last page does, so that sanitizers see a read past it.
  if (pages > 0) memory_.assign(origin_ + (pages - 1) * page_stride_ + page, kPoison);
}

std::int64_t PagePool::token_bytes() const {
  if (shape_.format == PageFormat::kFp8V32) return 656;
  if (shape_.format == PageFormat::kFp8V4) return 576 + 8;
  return shape_.format == PageFormat::kFp8Index ? 128 + 4 : shape_.width * size_of(shape_.dtype);
}

PagePool::Token PagePool::token(std::int64_t slot) const {
  const std::int64_t n = shape_.page_size;
  const std::int64_t page = origin_ + slot / n * page_stride_;
  const std::int64_t t = slot % n;
  switch (shape_.format) {
    case PageFormat::kFp8V32:
      return {page + t * 656, page + t * 656 + 512, page + t * 656 + 528, 4, 128};
    case PageFormat::kFp8V4:
      return {page + t * 576, page + n * 576 + t * 8, page + t * 576 + 448, 7, 64};
    case PageFormat::kFp8Index:
      return {page + t * 128, page + n * 128 + t * 4, 0, 1, 128};
    default:
      return {.tail = page + t * token_bytes()};
  }
}

DType PagePool::tail_type() const {
  return shape_.format == PageFormat::kPlain ? shape_.dtype : DType::kBFloat16;
}

void PagePool::write_scale(const Token& token, int group, float scale) {
  if (shape_.format == PageFormat::kFp8V4) {
    memory_[token.scales + group] = std::ilogb(scale) + 127;
  } else {
    std::memcpy(&memory_[token.scales + group * sizeof scale], &scale, sizeof scale);
  }
}

float PagePool::read_scale(const Token& token, int group) const {
  if (shape_.format == PageFormat::kFp8V4) {
    const int code = memory_[token.scales + group];
    return code == 255 ? kNaN : std::ldexp(1.0F, code - 127);
  }
  float scale = 0;
  std::memcpy(&scale, &memory_[token.scales + group * sizeof scale], sizeof scale);
  return scale;
}

void PagePool::write_tail(const Token& token, std::span<const float> values) {
  values = values.subspan(token.groups * token.group_size);
  std::vector<float> stored(values.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    store_float(stored.data(), tail_type(), i, values[i]);
  }
  std::copy_n(reinterpret_cast<const unsigned char*>(stored.data()),
              values.size() * size_of(tail_type()), &memory_[token.tail]);
}

void PagePool::write(std::int64_t slot, std::span<const float> values) {
  const Token at = token(slot);
  for (int group = 0; group < at.groups; ++group) {
    const int first = group * at.group_size;
    const double scale = writer_scale(values.subspan(first, at.group_size));
    write_scale(at, group, static_cast<float>(scale));
    for (int i = first; i < first + at.group_size; ++i) {
      memory_[at.codes + i] = nearest_code(values[i] / scale);
    }
  }
  write_tail(at, values);
}

void PagePool::write_random(std::int64_t slot, Random random, bool any_scale) {
  std::vector<float> values(shape_.width);
  for (float& value : values) value = random.normal();
  const Token at = token(slot);
  for (int group = 0; group < at.groups; ++group) {
    const int first = group * at.group_size;
    const std::span<const float> numbers = std::span(values).subspan(first, at.group_size);
    const float size = random.pick({0.25F, 1.0F, 1.0F, 2.0F});
    double scale = writer_scale(numbers) * size;
    if (any_scale && random.one_in(2)) {
      // With the large ones, every code is subnormal.
      scale = shape_.format == PageFormat::kFp8V4
                  ? random.pick({1.0, 128.0, 256.0})
                  : random.pick({largest_magnitude(numbers) * size / 448, -scale, 0.37, 300.0});
    }
    write_scale(at, group, static_cast<float>(scale));
    const auto factor = static_cast<float>(size / scale);
    for (int i = first; i < first + at.group_size; ++i) {
      memory_[at.codes + i] = float_to_e4m3(values[i] * factor);
    }
  }
  write_tail(at, values);
}

void PagePool::scramble(Random& random) {
  for (unsigned char& byte : memory_) byte = static_cast<unsigned char>(random.bits());
}

std::vector<float> PagePool::read(std::int64_t slot) const {
  const Token at = token(slot);
  std::vector<float> values;
  values.reserve(shape_.width);
  for (int group = 0; group < at.groups; ++group) {
    const float scale = read_scale(at, group);
    for (int i = group * at.group_size; i < (group + 1) * at.group_size; ++i) {
      values.push_back(rounded_to(DType::kBFloat16, kE4m3Values[memory_[at.codes + i]] * scale));
    }
  }
  std::vector<float> tail(shape_.width - values.size());
  std::copy_n(&memory_[at.tail], tail.size() * size_of(tail_type()),
              reinterpret_cast<unsigned char*>(tail.data()));
  for (std::int64_t i = 0; i < std::ssize(tail); ++i) {
    values.push_back(load_float(tail.data(), tail_type(), i));
  }
  return values;
}

Pages PagePool::on(Device device) {
  unsigned char* memory = memory_.data();
  on_gpu_ = {};
  if (device.type == DeviceType::kCuda && !memory_.empty()) {
    on_gpu_ = gpu::Buffer(device.index, memory_.size());
    memory = static_cast<unsigned char*>(on_gpu_.data());
    gpu::copy_to_device(device.index, memory, memory_.data(), memory_.size(), thread_stream);
  }
  const bool plain = shape_.format == PageFormat::kPlain;
  const DType dtype = plain ? shape_.dtype : shape_.rank == 4 ? DType::kFloat8E4M3 : DType::kUInt8;
  const std::int64_t n = shape_.page_size;
  const std::int64_t width = token_bytes() / size_of(dtype);
  Dims shape{pages_, n, width};
  if (shape_.rank == 4) shape = {pages_, n, 1, width};
  if (shape_.rank == 2 && !plain) shape = {pages_, n * width};
  Tensor data = Tensor::contiguous(pages_ > 0 ? memory + origin_ : nullptr, dtype, shape, device);
  data.strides[0] = page_stride_ / size_of(dtype);
  return {data, shape_.format, shape.rank() == 2 ? n : 0};
}

void PagePool::fetch() {
  if (on_gpu_.bytes() == 0) return;
  gpu::copy_to_host(0, memory_.data(), on_gpu_.data(), memory_.size(), thread_stream);
}

}  // namespace sparsetile::test
