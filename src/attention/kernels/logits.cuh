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

/// The slots under this warp's byte of Step::visited or Step::full.
ST_DEVICE u32 slots_of_blocks(const u64& warps, int column_shift) {
  const u32 blocks = reinterpret_cast<const u8*>(&warps)[consumer_warp()];
  if (column_shift >= kWholeStepShift) return blocks == 0 ? 0 : ~0U;
  const int run = 1 << (column_shift - 2);
  u32 slots = 0;
  ST_NO_UNROLL
  for (u32 left = blocks; left != 0; left &= left - 1) {
    slots |= first_slots(run) << ptx::lowest_bit(left) * run;
  }
  return slots;
}

/// Most of a function's cost is in what it works out, or looks up, for each query and for each key.
/// So a lane takes 8 slots of up to 8 rows, in place of its own 32 slots of 2 rows, and the warp
/// then trades the answers, a byte for each row, through its staging memory.
template <class Block>
ST_DEVICE Slots run_mask_function(const AttentionParams& params, const Step& step) {
  constexpr int kRowBytes = Block::kKeys / 32;
  constexpr int kLaneRows = 2 * kRowBytes;
  const int byte = lane_index() / 4 % kRowBytes;
  const int first_row = lane_index() / 4 / kRowBytes * kLaneRows;
  const i32 sequence = step.item.sequence;
  const i32 head = step.item.head;
  const i32 position = step.item.position + consumer_warp() * kWarpRows + first_row;
  const i32 key = step.key + byte * 32;
  u32 answers[kLaneRows] = {};
  ST_UNROLL
  for (int i = 0; i < kLaneRows * 8; ++i) {
    if (Block::Functions::mask(params.tables, sequence, head, position + i / 8,
                               key + slot_column(i % 8))) {
      answers[i / 8] |= 1U << i % 8;
    }
  }
  // A word for each row and each of the four lanes that share it.
  u32* words = reinterpret_cast<u32*>(Block::at(Block::staging())) +
               warp_in_group() * kWarpRows * kSlabRowBytes / sizeof(u32);
  ST_UNROLL
  for (int row = 0; row < kLaneRows; ++row) {
    reinterpret_cast<u8*>(words + (first_row + row) * 4 + lane_index() % 4)[byte] =
        static_cast<u8>(answers[row]);
  }
  ptx::sync_warp();
  const Slots allowed{{words[lane_index()], words[kWarpThreads + lane_index()]}};
  ptx::sync_warp();
  return allowed;
}

template <class Block>
ST_DEVICE Slots slots_under_blocks(const AttentionParams& params, const Step& step) {
  const int column_shift = params.visibility.blocks.column_shift;
  const u32 full = slots_of_blocks(step.full, column_shift);
  if constexpr (Block::Functions::kHasMask) {
    const u32 visited = slots_of_blocks(step.visited, column_shift);
    if (visited != full) {
      const Slots allowed = run_mask_function<Block>(params, step);
      return {{full | (visited & allowed.of_row[0]), full | (visited & allowed.of_row[1])}};
    }
  }
  return {{full, full}};
}

template <class Block>
ST_DEVICE Slots visible_slots(const AttentionParams& params, const Step& step, u32 flags) {
  Slots visible{{~0U, ~0U}};
  if (flags & Step::kBlocks) visible = slots_under_blocks<Block>(params, step);
  if (!(flags & Step::kEdge)) return visible;
  ST_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row(half);
    visible.of_row[half] &=
        slots_before(clamp(row + step.ahead, 0, step.count)) & ~slots_before(row + step.behind);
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

/// The scale, or after a tanh the softcap.
template <class Block>
ST_DEVICE float last_factor(const AttentionParams& params) {
  return Block::kScaling == Scaling::kSoftcap ? params.softcap : params.scale;
}

/// Whether scores are in their logits' order already, so that the last factor can wait for the
/// multiply-add in front of the exponential.
template <class Block>
inline constexpr bool kScalesLate =
    Block::kScaling != Scaling::kAnySign && !Block::Functions::kHasScore;

/// What turns the results of `transform_scores` into base-2 logits. It is positive.
template <class Block>
ST_DEVICE float late_scale(const AttentionParams& params) {
  return kScalesLate<Block> ? last_factor<Block>(params) * kLog2E : 1;
}

template <class Block>
ST_DEVICE void transform_scores(float (&scores)[Block::kKeys / 2], const AttentionParams& params,
                                const Step& step) {
  const float into_cap = params.scale * ptx::reciprocal(params.softcap);
  const i32 sequence = step.item.sequence;
  const i32 head = step.item.head;
  const i32 key = step.key;
  const i32 positions[2] = {step.item.position + tile_row(0), step.item.position + tile_row(1)};
  ST_UNROLL
  for (int i = 0; i < Block::kKeys / 2; ++i) {
    float x = scores[i];
    if constexpr (Block::kScaling == Scaling::kSoftcap) x = ptx::tanh(x * into_cap);
    if constexpr (!kScalesLate<Block>) {
      x *= last_factor<Block>(params);
      if constexpr (Block::Functions::kHasScore) {
        x = Block::Functions::score(params.tables, x, sequence, head, positions[i / 2 % 2],
                                    key + slot_column(column_slot(i)));
      }
      // Rounded here, and not fused into the subtraction of the reference: a score function may
      // hide keys with -1e30, whose rounding error alone would overflow the exponential.
      x = ptx::fma(x, kLog2E, 0);
    }
    scores[i] = x;
  }
}

}  // namespace sparsetile::attn
