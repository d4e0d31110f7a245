#include "mask/build.h"

#include <bit>

#include "core/arithmetic.h"
#include "mask/program.h"

namespace sparsetile::mask {

Layout::Layout(const MaskShape& shape) {
  blocks.rows = static_cast<i32>(ceil_div(shape.queries, shape.block.rows));
  blocks.words = static_cast<i32>(ceil_div(shape.keys, shape.block.columns * kWordColumns));
  blocks.row_shift = std::countr_zero(static_cast<u64>(shape.block.rows));
  blocks.column_shift = std::countr_zero(static_cast<u64>(shape.block.columns));
  blocks.head_stride = shape.heads > 1 ? blocks.rows : 0;
  blocks.batch_stride = shape.batch > 1 ? shape.heads * blocks.rows : 0;
  rows = shape.batch * shape.heads * blocks.rows;
}

Layout Layout::packed(const MaskShape& shape) {
  // Each sequence may end in a row that it does not fill.
  const std::int64_t rows = shape.queries / shape.block.rows + shape.batch;
  Layout layout({1, shape.heads, rows * shape.block.rows, shape.keys, shape.block});
  layout.blocks.packed = true;
  return layout;
}

std::int64_t Layout::bytes() const {
  return round_up<std::int64_t>(rows * (sizeof(RowSpan) + blocks.words * sizeof(BlockBits)),
                                alignof(RowSpan));
}

Blocks Layout::in(void* memory) const {
  Blocks placed = blocks;
  placed.spans = static_cast<RowSpan*>(memory);
  placed.bits = reinterpret_cast<BlockBits*>(placed.spans + rows);
  return placed;
}

bool varies_by_sequence(const MaskFunction& function, const Batch& batch) {
  return function.program().reads(kBatch) || batch.ragged() || batch.kv_lengths ||
         (batch.q_offsets && batch.q_offsets->strides[0] != 0);
}

}  // namespace sparsetile::mask
