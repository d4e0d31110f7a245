#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/arithmetic.h"
#include "sparsetile/mask.h"
#include "support/plain_array.h"

namespace sparsetile::test {

/// BlockKinds, row-major.
using Kinds = std::vector<std::int8_t>;
using Rule = std::function<bool(std::int64_t b, std::int64_t h, std::int64_t q, std::int64_t kv)>;

inline Dims blocks_shape(const MaskShape& shape) {
  return {shape.batch, shape.heads, ceil_div(shape.queries, shape.block.rows),
          ceil_div(shape.keys, shape.block.columns)};
}

inline Kinds kinds_of(const BlockMask& mask) {
  const Dims shape = blocks_shape(mask.shape);
  Kinds kinds(element_count(shape), -1);
  to_blocks(mask, Tensor::contiguous(kinds.data(), DType::kInt8, shape));
  return kinds;
}

inline Kinds built_kinds(const MaskFunction& function, const MaskShape& shape, Device device,
                         const QueryOffset& q_offset = {}) {
  const PlainArray lists = PlainArray::lists(shape, device);
  return kinds_of(block_mask(function, shape, lists.tensor(), q_offset));
}

/// Asks the rule about every pair. `q` counts from 0.
inline Kinds expected_kinds(const MaskShape& shape, const Rule& rule) {
  const Dims blocks = blocks_shape(shape);
  Kinds kinds(element_count(blocks), -1);
  for (std::int64_t plane = 0; plane < shape.batch * shape.heads; ++plane) {
    for (std::int64_t q = 0; q < shape.queries; ++q) {
      for (std::int64_t kv = 0; kv < shape.keys; ++kv) {
        const std::int64_t row = plane * blocks[2] + q / shape.block.rows;
        std::int8_t& kind = kinds[row * blocks[3] + kv / shape.block.columns];
        const std::int8_t own = rule(plane / shape.heads, plane % shape.heads, q, kv) ? 2 : 0;
        kind = kind == -1 || kind == own ? own : std::int8_t{1};
      }
    }
  }
  return kinds;
}

}  // namespace sparsetile::test
