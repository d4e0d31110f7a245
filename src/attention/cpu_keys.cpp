#include "attention/cpu_keys.h"

namespace sparsetile::attn {
namespace {

/// Keys that follow each other in one page.
struct Run {
  int at;
  int keys;
  /// -1 if it does not exist.
  std::int64_t page;
  std::int64_t slot;
};

template <class Visit>
void for_each_run(const Problem& problem, const Task& task, std::int64_t first, int count,
                  const Visit& visit) {
  const std::int64_t page_size = problem.page_size();
  std::int64_t column = first / page_size;
  std::int64_t slot = first % page_size;
  for (int at = 0; at < count; ++column, slot = 0) {
    const int keys = static_cast<int>(std::min<std::int64_t>(count - at, page_size - slot));
    const std::int64_t page = integer_at(*problem.block_table, task.b, column);
    visit(Run{at, keys, page >= 0 && page < problem.pages() ? page : -1, slot});
    at += keys;
  }
}

std::int64_t place_of(const KeyRotation& rotation, const Task& task, std::int64_t j) {
  const std::int64_t query = j - (task.sequence.keys - task.sequence.queries);
  if (rotation.positions && query >= 0) {
    return integer_at(*rotation.positions, task.sequence.q_begin + query);
  }
  return j < integer_at(rotation.places, task.b, 0) ? j
                                                    : j - integer_at(rotation.places, task.b, 1);
}

}  // namespace

cpu::KeySet present_keys(const Problem& problem, const Task& task, std::int64_t first,
                         cpu::KeySet keys) {
  for_each_run(problem, task, first, cpu::extent_of(keys).end, [&](const Run& run) {
    if (run.page < 0) keys &= ~cpu::keys_between(run.at, run.at + run.keys);
  });
  return keys;
}

void KeyRows::place(int at, int keys, std::int64_t outer, std::int64_t inner, std::int64_t head) {
  const void** to = &rows_[at];
  for (const Tensor* tensor : {&problem_.k, &problem_.v}) {
    const Dims& strides = tensor->strides;
    const std::int64_t offset = outer * strides[0] + inner * strides[1] + head * strides[2];
    const auto* row = static_cast<const std::byte*>(cpu::address_of(*tensor, offset));
    const std::int64_t step = strides[1] * size_of(tensor->dtype);
    for (int key = 0; key < keys; ++key) to[key] = row + key * step;
    to += count_;
  }
}

void KeyRows::locate(const Task& task, std::int64_t first, int count) {
  count_ = count;
  if (!problem_.paged()) {
    return place(0, count, task.batch, task.sequence.kv_begin + first, task.kv_head);
  }
  cpu::KeySet absent = 0;
  for_each_run(problem_, task, first, count, [&](const Run& run) {
    if (run.page >= 0) return place(run.at, run.keys, run.page, run.slot, task.kv_head);
    absent |= cpu::keys_between(run.at, run.at + run.keys);
  });
  // A hidden key's weight of 0 still multiplies a value, which must be finite.
  for (; absent != 0; absent &= absent - 1) {
    const int key = std::countr_zero(absent);
    rows_[key] = rows_[count - 1];
    rows_[count + key] = rows_[2 * count - 1];
  }
}

RotatedKeys::RotatedKeys(const Problem& problem, const cpu::Kernels& kernels)
    : rotation_(*problem.rotation),
      kernels_(kernels),
      format_{.dtype = problem.q.dtype, .size = problem.head_dim(), .step = 1},
      frequencies_(rotation_.frequencies.shape[1]),
      numbers_(format_.size),
      stride_(round_up<std::int64_t>(format_.size, cpu::kCacheLine / sizeof(float))),
      rotated_(cpu::kTileKeys * stride_) {}

cpu::Rows RotatedKeys::rotate(const Task& task, std::int64_t first, const KeyRows& rows) {
  const Tensor& frequencies = rotation_.frequencies;
  cpu::load_row(kernels_, cpu::RowFormat::of(frequencies),
                cpu::address_of(frequencies, task.b * frequencies.strides[0]), frequencies_.data());
  const cpu::WordFormat floats(kernels_, DType::kFloat32);
  const cpu::RowFormat stored = rows.key_format();
  const cpu::Rows keys = rows.keys();
  for (int key = 0; key < std::ssize(keys); ++key) {
    floats.load(stored, keys[key], numbers_.data());
    kernels_.rotate(frequencies_, static_cast<float>(place_of(rotation_, task, first + key)),
                    rotation_.factor, rotation_.interleaved, numbers_.data());
    float* row = rotated_.data() + key * stride_;
    cpu::store_row(kernels_, numbers_.data(), 1, format_, row);
    rows_[key] = row;
  }
  return cpu::Rows(rows_).first(keys.size());
}

}  // namespace sparsetile::attn
