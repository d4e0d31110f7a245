#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gpu/memory.h"
#include "sparsetile/tensor.h"
#include "support/random.h"

namespace sparsetile::test {

enum class Layout : std::uint8_t {
  // Rows are contiguous, and start on 16-byte boundaries if their length allows it.
  kContiguous,
  kPadded,
  kTransposed,
  kReversed,
  kBroadcast,
  // These never have such rows.
  kMisaligned,
  kSpacedColumns,
  kColumnMajor,
  kReversedColumns,
};

std::string_view to_string(Layout layout);

Layout aligned_layout(Random& random);
Layout unaligned_layout(Random& random);
Layout input_layout(Random& random);
/// Any but a broadcast.
Layout result_layout(Random& random);

/// Bytes of this value make a NaN of every floating type.
inline constexpr unsigned char kPoison = 0xFF;

/// A strided tensor with its memory on the host, and a copy on the GPU when asked.
///
/// Floating arrays start as NaN throughout, and integer arrays as zeros. An input's memory ends
/// where the view does, so that sanitizers see a read outside it; a result has guard bytes.
/// A row is a position in all dimensions but the last, in row-major order.
class Array {
 public:
  enum class Role : std::uint8_t { kInput, kResult };

  Array() = default;
  Array(DType dtype, const Dims& shape, Layout layout, Role role = Role::kInput);

  DType dtype() const { return view_.dtype; }
  const Dims& shape() const { return view_.shape; }
  std::int64_t rows() const;
  std::int64_t width() const { return view_.rank() == 0 ? 1 : view_.shape.back(); }
  std::int64_t size() const { return rows() * width(); }

  // By row-major position.
  float get(std::int64_t position) const;
  void set(std::int64_t position, float value);
  std::int64_t get_integer(std::int64_t position) const;
  /// Clamps to the type's range.
  void set_integer(std::int64_t position, std::int64_t value);
  /// For the types of one byte.
  void set_byte(std::int64_t position, unsigned char value);

  std::vector<float> row(std::int64_t number) const;
  void set_row(std::int64_t number, std::span<const float> values);
  void set_normal_row(std::int64_t number, Random random);
  void fill_normal(Random& random);
  void poison();

  /// The view on a device. On the GPU, it holds what the host has now.
  Tensor on(Device device);
  /// Brings back what the GPU holds, if the last view was there.
  void fetch();

  /// The elements' bytes in row-major order.
  std::vector<unsigned char> bytes() const;
  bool is_all_poison() const;
  /// Whether the guards and the gaps between elements still hold poison.
  bool is_poison_outside() const;

 private:
  /// In elements from the start of `memory_`.
  std::int64_t row_start(std::int64_t number) const;
  std::int64_t place(std::int64_t position) const;
  std::int64_t column_stride() const { return view_.rank() == 0 ? 1 : view_.strides.back(); }

  Tensor view_;
  std::int64_t origin_ = 0;
  bool broadcast_ = false;
  std::vector<unsigned char> memory_;
  gpu::Buffer on_gpu_;
};

/// The view of position `index` along an axis, which stays with extent 1.
Tensor slice(const Tensor& tensor, int axis, std::int64_t index);
Tensor without_axis(const Tensor& tensor, int axis);

}  // namespace sparsetile::test
