#include <algorithm>
#include <array>
#include <cstring>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "cpu/threads.h"
#include "rope/move.h"

namespace sparsetile::rope {
namespace {

/// Fewer numbers than this are not worth a thread.
constexpr std::int64_t kTaskNumbers = 1 << 15;

using Row = std::array<float, 2 * kMaxPairs>;

/// A head of one token.
struct Head {
  Head(const Part& part, const device::View<3>& view, const i32* rows, i32 token, i32 head)
      : dtype(static_cast<DType>(view.type)),
        data(static_cast<std::byte*>(view.data) +
             ((rows != nullptr ? rows[token] : token) * view.strides[0] + head * view.strides[1]) *
                 size_of(dtype)),
        stride(view.strides[2]),
        columns(part.columns),
        scale(part.scales != nullptr ? part.scales[head] : 1) {}

  template <class T, class Convert>
  void load_as(Row& row, const Convert& convert) const {
    const T* numbers = reinterpret_cast<const T*>(data);
    for (i64 i = 0; i < columns; ++i) row[i] = convert(numbers[i * stride]);
  }

  template <class T, class Convert>
  void store_as(const Row& row, const Convert& convert) const {
    T* numbers = reinterpret_cast<T*>(data);
    for (i64 i = 0; i < columns; ++i) numbers[i * stride] = convert(row[i]);
  }

  void load(Row& row) const {
    switch (dtype) {
      case DType::kBFloat16:
        return load_as<u16>(row, [](u16 bits) { return bfloat16_to_float(bits); });
      case DType::kFloat16:
        return load_as<u16>(row, [](u16 bits) { return float16_to_float(bits); });
      case DType::kFloat8E4M3:
        return load_as<u8>(row, [this](u8 bits) { return e4m3_to_float(bits) * scale; });
      default:
        return load_as<float>(row, [](float value) { return value; });
    }
  }

  void store(const Row& row) const {
    switch (dtype) {
      case DType::kBFloat16:
        return store_as<u16>(row, [](float value) { return float_to_bfloat16(value); });
      case DType::kFloat16:
        return store_as<u16>(row, [](float value) { return float_to_float16(value); });
      case DType::kFloat8E4M3:
        return store_as<u8>(row, [by = scale](float value) { return float_to_e4m3(value / by); });
      default:
        return store_as<float>(row, [](float value) { return value; });
    }
  }

  DType dtype;
  std::byte* data;
  i64 stride;
  i64 columns;
  float scale;
};

/// The phases of one token.
class Rotation {
 public:
  Rotation(const Move& move, const FrequencyTable& frequencies, i32 token)
      : pairs_(move.pairing.pairs), interleaved_(move.pairing.interleaved) {
    if (pairs_ == 0) return;
    const device::View<1>& positions = move.positions;
    const i64 position = load_integer(positions.data, static_cast<DType>(positions.type),
                                      token * positions.strides[0]);
    const i64 row = frequencies.stride == 0 ? 0 : frequencies.sequences[token];
    for (i64 i = 0; i < pairs_; ++i) {
      const Phase phase = phase_at(position, frequencies.table[row * frequencies.stride + i]);
      cos_[i] = phase.cos * move.pairing.magnitude;
      sin_[i] = phase.sin * move.pairing.magnitude;
    }
  }

  void apply(Row& row) const { interleaved_ ? turn<2>(row, 1) : turn<1>(row, pairs_); }

 private:
  template <int kStep>
  void turn(Row& row, i64 apart) const {
    for (i64 i = 0; i < pairs_; ++i) {
      const float x = row[i * kStep];
      const float y = row[i * kStep + apart];
      row[i * kStep] = x * cos_[i] - y * sin_[i];
      row[i * kStep + apart] = x * sin_[i] + y * cos_[i];
    }
  }

  i64 pairs_;
  bool interleaved_;
  std::array<float, kMaxPairs> cos_;
  std::array<float, kMaxPairs> sin_;
};

void move_token(const Move& move, const FrequencyTable& frequencies, i32 token) {
  const Rotation rotation(move, frequencies, token);
  Row row;
  for (const Part& part : move.parts) {
    for (i32 head = 0; head < part.heads; ++head) {
      const Head source(part, part.source, part.source_rows, token, head);
      const Head target(part, part.target, part.target_rows, token, head);
      if (!part.rotates && source.dtype == target.dtype && source.stride == 1 &&
          target.stride == 1) {
        std::memcpy(target.data, source.data, source.columns * size_of(source.dtype));
        continue;
      }
      source.load(row);
      if (part.rotates) rotation.apply(row);
      target.store(row);
    }
  }
}

}  // namespace

void move_on_cpu(const Move& move, const FrequencyTable& frequencies) {
  const std::int64_t tokens =
      move.real_tokens != nullptr ? std::min(move.tokens, *move.real_tokens) : move.tokens;
  std::int64_t numbers = 1;
  for (const Part& part : move.parts) numbers += std::int64_t{part.heads} * part.columns;
  const std::int64_t task_tokens = ceil_div(kTaskNumbers, numbers);
  const std::int64_t tasks = ceil_div(tokens, task_tokens);
  const auto workers = static_cast<int>(std::clamp<std::int64_t>(tasks, 1, cpu::thread_count()));
  cpu::parallel_for(tasks, workers, [&](std::int64_t task, int) {
    const std::int64_t end = std::min(tokens, (task + 1) * task_tokens);
    for (std::int64_t token = task * task_tokens; token < end; ++token) {
      move_token(move, frequencies, static_cast<i32>(token));
    }
  });
}

}  // namespace sparsetile::rope
