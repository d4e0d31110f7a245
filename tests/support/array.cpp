#include "support/array.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "support/stream.h"

namespace sparsetile::test {
namespace {

constexpr std::int64_t kGuardElements = 256;
constexpr std::int64_t kPadding = 8;
/// Smaller arrays are not worth waking threads for.
constexpr std::int64_t kParallelElements = 1 << 18;

/// The axes from the innermost in memory to the outermost.
std::vector<int> axis_order(int rank, Layout layout) {
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::kColumnMajor) std::ranges::reverse(order);
  if (layout == Layout::kTransposed && rank > 1) std::reverse(order.begin() + 1, order.end());
  return order;
}

/// The outermost axis that has more than one position, unless that is the row itself.
int broadcast_axis(const Dims& shape) {
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) {
    if (shape[axis] > 1) return axis;
  }
  return -1;
}

Dims make_strides(const Dims& shape, Layout layout) {
  Dims strides = shape;
  const bool spaced = layout == Layout::kSpacedColumns || layout == Layout::kColumnMajor;
  std::int64_t stride = spaced ? 2 : 1;
  for (const int axis : axis_order(shape.rank(), layout)) {
    const bool is_row = axis == shape.rank() - 1;
    if (layout == Layout::kBroadcast && axis == broadcast_axis(shape)) {
      strides[axis] = 0;
      continue;
    }
    const bool reversed = layout == (is_row ? Layout::kReversedColumns : Layout::kReversed);
    strides[axis] = reversed ? -stride : stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
    if (layout == Layout::kPadded) stride = round_up(stride, kPadding) + kPadding;
    if (layout == Layout::kMisaligned) stride += 3;
  }
  return strides;
}

float load_number(const unsigned char* data, DType dtype, std::int64_t offset) {
  return dtype == DType::kFloat8E4M3 ? e4m3_to_float(data[offset])
                                     : load_float(data, dtype, offset);
}

void store_number(unsigned char* data, DType dtype, std::int64_t offset, float value) {
  if (dtype == DType::kFloat8E4M3) {
    data[offset] = float_to_e4m3(value);
  } else {
    store_float(data, dtype, offset, value);
  }
}

bool all_poison(const std::vector<unsigned char>& bytes) {
  // Each byte equals the next, and memcmp is quick about it.
  return bytes.empty() || (bytes[0] == kPoison &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace

std::string_view to_string(Layout layout) {
  constexpr std::array kNames{"contiguous",     "padded",       "transposed",
                              "reversed",       "broadcast",    "misaligned",
                              "spaced columns", "column-major", "reversed columns"};
  return kNames.at(static_cast<std::size_t>(layout));
}

Layout aligned_layout(Random& random) {
  return random.pick({Layout::kContiguous, Layout::kPadded, Layout::kTransposed, Layout::kReversed,
                      Layout::kBroadcast});
}

Layout unaligned_layout(Random& random) {
  return random.pick({Layout::kMisaligned, Layout::kSpacedColumns, Layout::kColumnMajor,
                      Layout::kReversedColumns});
}

Layout input_layout(Random& random) {
  return random.one_in(3) ? unaligned_layout(random) : aligned_layout(random);
}

Layout result_layout(Random& random) {
  const Layout layout = input_layout(random);
  return layout == Layout::kBroadcast ? Layout::kContiguous : layout;
}

Array::Array(DType dtype, const Dims& shape, Layout layout, Role role)
    : view_{nullptr, dtype, shape, make_strides(shape, layout), {}},
      broadcast_(layout == Layout::kBroadcast) {
  if (size() == 0) return;
  const std::int64_t guard = role == Role::kResult ? kGuardElements : 0;
  origin_ = guard + (layout == Layout::kMisaligned ? 1 : 0);
  std::int64_t after_origin = 1 + guard;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::int64_t reach = (shape[axis] - 1) * view_.strides[axis];
    (reach < 0 ? origin_ : after_origin) += std::abs(reach);
  }
  memory_.assign((origin_ + after_origin) * size_of(dtype), is_integer(dtype) ? 0 : kPoison);
}

std::int64_t Array::rows() const { return view_.rank() == 0 ? 1 : element_count(leading(shape())); }

std::int64_t Array::row_start(std::int64_t number) const {
  std::int64_t start = origin_;
  for (int axis = view_.rank() - 2; axis >= 0; --axis) {
    start += number % view_.shape[axis] * view_.strides[axis];
    number /= view_.shape[axis];
  }
  return start;
}

std::int64_t Array::place(std::int64_t position) const {
  return row_start(position / width()) + position % width() * column_stride();
}

float Array::get(std::int64_t position) const {
  return load_number(memory_.data(), dtype(), place(position));
}

void Array::set(std::int64_t position, float value) {
  store_number(memory_.data(), dtype(), place(position), value);
}

std::int64_t Array::get_integer(std::int64_t position) const {
  return load_integer(memory_.data(), dtype(), place(position));
}

void Array::set_integer(std::int64_t position, std::int64_t value) {
  using Limits = std::numeric_limits<std::int32_t>;
  if (dtype() == DType::kInt64) {
    reinterpret_cast<std::int64_t*>(memory_.data())[place(position)] = value;
  } else {
    reinterpret_cast<std::int32_t*>(memory_.data())[place(position)] =
        static_cast<std::int32_t>(std::clamp<std::int64_t>(value, Limits::min(), Limits::max()));
  }
}

void Array::set_byte(std::int64_t position, unsigned char value) {
  memory_[place(position)] = value;
}

std::vector<float> Array::row(std::int64_t number) const {
  std::vector<float> values(width());
  std::int64_t at = row_start(number);
  for (float& value : values) {
    value = load_number(memory_.data(), dtype(), at);
    at += column_stride();
  }
  return values;
}

void Array::set_row(std::int64_t number, std::span<const float> values) {
  std::int64_t at = row_start(number);
  for (const float value : values) {
    store_number(memory_.data(), dtype(), at, value);
    at += column_stride();
  }
}

void Array::set_normal_row(std::int64_t number, Random random) {
  std::vector<float> values(width());
  for (float& value : values) value = random.normal();
  set_row(number, values);
}

void Array::fill_normal(Random& random) {
  const std::uint64_t seed = random.bits();
  const std::int64_t count = rows();
  // The rows of a broadcast share memory.
#pragma omp parallel for if (size() >= kParallelElements && !broadcast_)
  for (std::int64_t number = 0; number < count; ++number) {
    set_normal_row(number, Random(seed + number));
  }
}

void Array::poison() { std::ranges::fill(memory_, kPoison); }

Tensor Array::on(Device device) {
  Tensor view = view_;
  view.device = device;
  if (device.type != DeviceType::kCuda) on_gpu_ = {};
  if (memory_.empty()) return view;
  void* memory = memory_.data();
  if (device.type == DeviceType::kCuda) {
    // The address stays the same, for graphs.
    if (on_gpu_.bytes() == 0) on_gpu_ = gpu::Buffer(device.index, memory_.size());
    memory = on_gpu_.data();
    gpu::copy_to_device(device.index, memory, memory_.data(), memory_.size(), thread_stream);
  }
  view.data = static_cast<unsigned char*>(memory) + origin_ * size_of(dtype());
  return view;
}

void Array::fetch() {
  if (on_gpu_.bytes() == 0) return;
  gpu::copy_to_host(0, memory_.data(), on_gpu_.data(), memory_.size(), thread_stream);
}

std::vector<unsigned char> Array::bytes() const {
  const int element = size_of(dtype());
  std::vector<unsigned char> packed(size() * element);
  const std::int64_t count = packed.empty() ? 0 : rows();
#pragma omp parallel for if (size() >= kParallelElements)
  for (std::int64_t number = 0; number < count; ++number) {
    const std::int64_t start = row_start(number);
    for (std::int64_t column = 0; column < width(); ++column) {
      std::memcpy(&packed[(number * width() + column) * element],
                  &memory_[(start + column * column_stride()) * element], element);
    }
  }
  return packed;
}

bool Array::is_all_poison() const { return all_poison(memory_); }

bool Array::is_poison_outside() const {
  std::vector<unsigned char> rest = memory_;
  const int element = size_of(dtype());
  const std::int64_t run = column_stride() == 1 ? width() : 1;
  const std::int64_t count = rest.empty() ? 0 : rows();
#pragma omp parallel for if (size() >= kParallelElements)
  for (std::int64_t number = 0; number < count; ++number) {
    const std::int64_t start = row_start(number);
    for (std::int64_t column = 0; column < width(); column += run) {
      std::memset(&rest[(start + column * column_stride()) * element], kPoison, run * element);
    }
  }
  return all_poison(rest);
}

Tensor slice(const Tensor& tensor, int axis, std::int64_t index) {
  Tensor view = tensor;
  view.data = static_cast<char*>(view.data) + index * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = 1;
  return view;
}

Tensor without_axis(const Tensor& tensor, int axis) {
  const auto erased = [&](const Dims& dims) {
    std::vector<std::int64_t> values(dims.begin(), dims.end());
    values.erase(values.begin() + axis);
    return Dims(values);
  };
  return {tensor.data, tensor.dtype, erased(tensor.shape), erased(tensor.strides), tensor.device};
}

}  // namespace sparsetile::test
