#pragma once

// From a step's scores to its logits: scale, softcap, the score function and the masks. A thread
// holds up to 32 columns of two rows, and names the columns by slot (see slab.cuh).

#include "attention/kernels/block.cuh"
#include "device/softmax.cuh"

namespace sparsetile::attn {

/// A bit for each slot of a thread's two rows.
struct Slots {
  u32 of_row[2];
};

ST_DEVICE u32 first_slots(int count) { return count >= 32 ? ~0U : (1U << count) - 1; }

ST_DEVICE u32 slots_before(int column) {
  const int past = column < fragment_column() ? 0 : column - fragment_column();
  return first_slots(past / 8 * 2 + clamp(past % 8, 0, 2));
}

/// The slots under a strip's byte of Step::visited or Step::full.
ST_DEVICE u32 slots_of_blocks(const u64& strips, int column_shift, int strip) {
  const u32 blocks = reinterpret_cast<const u8*>(&strips)[strip];
  if (column_shift >= kWholeStepShift) return blocks == 0 ? 0 : ~0U;
  const int run = 1 << (column_shift - 2);
  u32 slots = 0;
  ST_NO_UNROLL
  for (u32 left = blocks; left != 0; left &= left - 1) {
    slots |= first_slots(run) << ptx::lowest_bit(left) * run;
  }
  return slots;
}

/// Runs the function for the strip's queries, of which there are at most kQueries. Heads share a
/// tile only if it does not tell them apart.
///
/// Most of its cost is in what it works out, or looks up, for each query and for each key. So a
/// lane takes 8 slots of up to 8 queries, in place of its own 32 slots of 2 rows, and the warp then
/// trades the answers, a byte for each query, through its staging memory.
template <class Block, int kQueries>
ST_DEVICE Slots run_mask_function(const AttentionParams& params, const Step& step, int strip) {
  constexpr int kRowBytes = Block::kKeys / 32;
  constexpr int kLaneQueries = mask::most(kQueries * kRowBytes / 8, 1);
  const int byte = lane_index() / 4 % kRowBytes;
  const int own_query = lane_index() / 4 / kRowBytes * kLaneQueries;
  const Packing packing = step.item.packing;
  const int first_query = packing.query(strip * kWarpRows);
  const i32 sequence = step.item.sequence;
  const i32 head = step.item.head;
  const i32 position = step.item.position + first_query + own_query;
  const i32 key = step.key + byte * 32;
  u32 answers[kLaneQueries] = {};
  ST_UNROLL
  for (int i = 0; i < kLaneQueries * 8; ++i) {
    if (Block::Functions::mask(params.tables, sequence, head, position + i / 8,
                               key + slot_column(i % 8))) {
      answers[i / 8] |= 1U << i % 8;
    }
  }
  // A word for each query and each of the four lanes that share a row.
  u32* words = reinterpret_cast<u32*>(Block::at(Block::staging())) +
               warp_in_group() * kWarpRows * kSlabRowBytes / sizeof(u32) + lane_index() % 4;
  ST_UNROLL
  for (int i = 0; i < kLaneQueries; ++i) {
    reinterpret_cast<u8*>(words + (own_query + i) * 4)[byte] = static_cast<u8>(answers[i]);
  }
  ptx::sync_warp();
  const Slots allowed{{words[(packing.query(tile_row(0, strip)) - first_query) * 4],
                       words[(packing.query(tile_row(1, strip)) - first_query) * 4]}};
  ptx::sync_warp();
  return allowed;
}

template <class Block>
ST_DEVICE Slots slots_under_blocks(const AttentionParams& params, const Step& step, int strip) {
  const int column_shift = params.visibility.blocks.column_shift;
  const u32 full = slots_of_blocks(step.full, column_shift, strip);
  if constexpr (Block::Functions::kHasMask) {
    const u32 visited = slots_of_blocks(step.visited, column_shift, strip);
    if (visited != full) {
      const Slots allowed =
          step.item.packing.heads >= kHeadsForShortMasks
              ? run_mask_function<Block, kWarpRows / kHeadsForShortMasks>(params, step, strip)
              : run_mask_function<Block, kWarpRows>(params, step, strip);
      return {{full | (visited & allowed.of_row[0]), full | (visited & allowed.of_row[1])}};
    }
  }
  return {{full, full}};
}

template <class Block>
ST_DEVICE Slots visible_slots(const AttentionParams& params, const Step& step, u32 flags,
                              int strip) {
  Slots visible{{~0U, ~0U}};
  if (flags & Step::kBlocks) visible = slots_under_blocks<Block>(params, step, strip);
  if (flags & Step::kHoles) {
    visible.of_row[0] &= step.present[lane_index() % 4];
    visible.of_row[1] &= step.present[lane_index() % 4];
  }
  if (!(flags & Step::kEdge)) return visible;
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = step.item.packing.query(tile_row(half, strip));
    visible.of_row[half] &=
        slots_before(clamp(query + step.ahead, 0, step.count)) & ~slots_before(query + step.behind);
  }
  return visible;
}

template <int kCount>
ST_DEVICE void hide(float (&scores)[kCount], const Slots& visible) {
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    ST_UNROLL
    for (int slot = 0; slot < kCount / 2; ++slot) {
      if (!(visible.of_row[half] & 1U << slot))
        scores[slot / 2 * 4 + half * 2 + slot % 2] = -infinity();
    }
  }
}

template <class Block>
ST_DEVICE float scale_of(const AttentionParams& params, const Item& item) {
  return Block::kWidens ? params.scale * item.k_scale : params.scale;
}

/// The scale, or after a tanh the softcap.
template <class Block>
ST_DEVICE float last_factor(const AttentionParams& params, const Item& item) {
  return Block::kScaling == Scaling::kSoftcap ? params.softcap : scale_of<Block>(params, item);
}

/// Whether scores are in their logits' order already, so that the last factor can wait for the
/// multiply-add in front of the exponential.
template <class Block>
inline constexpr bool kScalesLate =
    Block::kScaling != Scaling::kAnySign && !Block::Functions::kHasScore;

/// What turns the results of `transform_scores` into base-2 logits. It is positive.
template <class Block>
ST_DEVICE float late_scale(const AttentionParams& params, const Item& item) {
  return kScalesLate<Block> ? last_factor<Block>(params, item) * kLog2E : 1;
}

template <class Block>
ST_DEVICE void transform_scores(float (&scores)[Block::kKeys / 2], const AttentionParams& params,
                                const Step& step, int strip) {
  const Item& item = step.item;
  const float into_cap = scale_of<Block>(params, item) * ptx::reciprocal(params.softcap);
  const float factor = last_factor<Block>(params, item);
  const i32 sequence = item.sequence;
  const i32 key = step.key;
  const i32 heads[2] = {item.head + item.packing.head(tile_row(0, strip)),
                        item.head + item.packing.head(tile_row(1, strip))};
  const i32 positions[2] = {item.position + item.packing.query(tile_row(0, strip)),
                            item.position + item.packing.query(tile_row(1, strip))};
  ST_UNROLL
  for (int i = 0; i < Block::kKeys / 2; ++i) {
    float x = scores[i];
    if constexpr (Block::kScaling == Scaling::kSoftcap) x = ptx::tanh(x * into_cap);
    if constexpr (!kScalesLate<Block>) {
      x *= factor;
      if constexpr (Block::Functions::kHasScore) {
        x = Block::Functions::score(params.tables, x, sequence, heads[i / 2 % 2],
                                    positions[i / 2 % 2], key + slot_column(column_slot(i)));
      }
      // Rounded here, and not fused into the subtraction of the reference: a score function may
      // hide keys with -1e30, whose rounding error alone would overflow the exponential.
      x = ptx::fma(x, kLog2E, 0);
    }
    scores[i] = x;
  }
}

}  // namespace sparsetile::attn
