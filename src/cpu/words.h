#pragma once

#include <cstdint>
#include <cstring>

#include "core/fp8.h"
#include "cpu/rows.h"

namespace sparsetile::cpu {

/// Turns rows into the operands of a product: 32-bit words, each a float32 or two bfloat16.
class WordFormat {
 public:
  /// For products of numbers of type `dtype`.
  WordFormat(const Kernels& kernels, DType dtype)
      : kernels_(kernels),
        pairs_(kernels.attend_bfloat16 != nullptr &&
               (dtype == DType::kBFloat16 || dtype == DType::kFloat8E4M3)) {}

  bool pairs() const { return pairs_; }
  std::int64_t words(std::int64_t numbers) const { return pairs_ ? (numbers + 1) / 2 : numbers; }
  std::int64_t numbers(std::int64_t words) const { return pairs_ ? 2 * words : words; }

  /// Whether a row already consists of words.
  bool matches(const RowFormat& format) const {
    return format.step == 1 && format.dtype == (pairs_ ? DType::kBFloat16 : DType::kFloat32);
  }

  /// Leaves what follows the row's numbers as it was.
  void load(const RowFormat& format, const void* row, float* words) const {
    if (format.dtype == DType::kFloat8E4M3) {
      load_e4m3(format, static_cast<const std::uint8_t*>(row), words);
    } else if (!pairs_) {
      load_row(kernels_, format, row, words);
    } else if (format.step == 1) {
      std::memcpy(words, row, format.size * sizeof(std::uint16_t));
    } else {
      for (std::int64_t i = 0; i < format.size; ++i) {
        store_half(static_cast<const std::uint16_t*>(row)[i * format.step], i, words);
      }
    }
  }

 private:
  static void store_half(std::uint16_t bits, std::int64_t at, float* words) {
    std::memcpy(reinterpret_cast<std::byte*>(words) + at * sizeof bits, &bits, sizeof bits);
  }

  void load_e4m3(const RowFormat& format, const std::uint8_t* row, float* words) const {
    if (format.step == 1 && pairs_) return kernels_.e4m3_to_bfloat16(row, format.size, words);
    if (format.step == 1) return kernels_.widen_e4m3(row, format.size, words);
    for (std::int64_t i = 0; i < format.size; ++i) {
      const float number = e4m3_to_float(row[i * format.step]);
      if (pairs_) {
        store_half(float_to_bfloat16(number), i, words);
      } else {
        words[i] = number;
      }
    }
  }

  const Kernels& kernels_;
  bool pairs_;
};

}  // namespace sparsetile::cpu
