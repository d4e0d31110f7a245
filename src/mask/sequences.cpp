#include "mask/sequences.h"

#include <algorithm>

#include "core/tensor.h"
#include "gpu/view.h"
#include "mask/kernels/captures.h"

namespace sparsetile::mask {

std::vector<Sequence> sequences(const Batch& batch) {
  const auto read = [](const Tensor& array, std::int64_t b, std::int64_t low, std::int64_t high) {
    return std::clamp(load_integer(array.data, array.dtype, b * array.strides[0]), low, high);
  };
  std::vector<Sequence> all(batch.count);
  std::int64_t q_end = batch.ragged() ? read(*batch.q_starts, 0, 0, batch.queries) : 0;
  for (std::int64_t b = 0; b < batch.count; ++b) {
    Sequence& one = all[b];
    one.queries = batch.queries;
    if (batch.ragged()) {
      one.q_begin = q_end;
      q_end = read(*batch.q_starts, b + 1, q_end, batch.queries);
      one.queries = q_end - one.q_begin;
    }
    if (batch.kv_starts) {
      one.kv_begin = read(*batch.kv_starts, b, 0, batch.keys);
      one.keys = read(*batch.kv_starts, b + 1, one.kv_begin, batch.keys) - one.kv_begin;
    } else {
      one.keys = batch.kv_lengths ? read(*batch.kv_lengths, b, 0, batch.keys) : batch.keys;
    }
    one.q_offset = batch.q_offsets ? read(*batch.q_offsets, b, -kMaxLength, kMaxLength)
                                   : batch.q_offset.value_or(one.keys - one.queries);
  }
  return all;
}

DeviceBatch device_batch(const Batch& batch) {
  return {.q_starts = gpu::make_view<1>(batch.q_starts),
          .kv_starts = gpu::make_view<1>(batch.kv_starts),
          .kv_lengths = gpu::make_view<1>(batch.kv_lengths),
          .q_offsets = gpu::make_view<1>(batch.q_offsets),
          .count = static_cast<i32>(batch.count),
          .queries = static_cast<i32>(batch.queries),
          .keys = static_cast<i32>(batch.keys),
          .q_offset = static_cast<i32>(batch.q_offset.value_or(0)),
          .aligns_ends = !batch.q_offset};
}

}  // namespace sparsetile::mask
