#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "sparsetile/export.h"
#include "sparsetile/expression.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

namespace masks {

/// `q >= kv`
SPARSETILE_API MaskFunction causal();
/// Causal, over the last `keys` keys, the query's own among them.
SPARSETILE_API MaskFunction sliding_window(std::int64_t keys);
/// Query and key have the same entry in `ids`, which is `[L]` or `[B, L]`. Not causal by itself.
SPARSETILE_API MaskFunction document(const Tensor& ids);
/// The key is among the first `keys`, a number or `[B]`. `prefix(n) | causal()` is a prefix LM.
SPARSETILE_API MaskFunction prefix(std::int64_t keys);
SPARSETILE_API MaskFunction prefix(const Tensor& keys);

}  // namespace masks

/// Where a sequence's first query stands among its keys: a default, a number or `[B]` integers.
using QueryOffset = std::variant<std::monostate, std::int64_t, Tensor>;

/// Each side is 16, 32, 64, 128 or 256.
struct BlockSize {
  std::int64_t rows = 128;
  std::int64_t columns = 128;
};

struct MaskShape {
  /// 1 serves every sequence, or every head.
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  /// For ragged calls, those of the longest sequence.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  BlockSize block{};
};

/// What `to_blocks` gives for a block. Pairs past the lengths do not count.
enum class BlockKind : std::int8_t { kEmpty, kPartial, kFull };

/// Which blocks of queries by keys attention visits. It is a view, and cheap to copy.
struct BlockMask {
  MaskShape shape;
  /// The caller's memory: contiguous int32 `[block_mask_words(shape)]`, 16-byte aligned. The
  /// layout is the library's own, and the same on every device.
  Tensor lists;
  /// Decides the pairs of partial blocks.
  std::optional<MaskFunction> function{};
  /// The default of the calls that take this mask.
  QueryOffset q_offset{};
  /// The lists were worked out from `function`, so they serve only the sequences and heads that
  /// `shape` counts if it reads `b` or `h`.
  bool from_function = false;
};

/// Checks the shape and gives the length of `BlockMask::lists`.
SPARSETILE_API std::int64_t block_mask_words(const MaskShape& shape);

/// Fills `lists`, on their device, with the exact kind of each block. The default `q_offset` is
/// `keys - queries`. It needs no workspace, and on the GPU does not synchronise.
SPARSETILE_API BlockMask block_mask(const MaskFunction& function, const MaskShape& shape,
                                    const Tensor& lists, const QueryOffset& q_offset = {},
                                    const Context& context = {});

/// As `block_mask`, from `blocks [batch, heads, rows, columns]`: bools, or int8 BlockKinds. With a
/// function, a true block is partial; without one, every block that is not empty is full.
SPARSETILE_API BlockMask block_mask_from_blocks(const Tensor& blocks, const MaskShape& shape,
                                                const Tensor& lists,
                                                const std::optional<MaskFunction>& function = {},
                                                const Context& context = {});

// These three read the lists, so on the GPU they wait for the stream.

/// Writes BlockKinds to `blocks`: contiguous int8 `[batch, heads, rows, columns]`, on the CPU or on
/// the mask's device.
SPARSETILE_API void to_blocks(const BlockMask& mask, const Tensor& blocks,
                              const Context& context = {});

/// The share of blocks that are visited; 0 if there are none.
SPARSETILE_API double density(const BlockMask& mask, const Context& context = {});

/// The shape, the density, and a picture of the blocks of the first sequence and head.
SPARSETILE_API std::string to_string(const BlockMask& mask, const Context& context = {});

}  // namespace sparsetile
