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
ST_DEVICE u32 slots_of_blocks(u64 warps, int column_shift) {
  const int run = 1 << (column_shift - 2);
  u32 slots = 0;
  ST_NO_UNROLL
  for (u32 left = static_cast<u8>(warps >> consumer_warp() * 8); left != 0; left &= left - 1) {
    slots |= first_slots(run) << ptx::lowest_bit(left) * run;
  }
  return slots;
}

ST_DEVICE i32 query_position(const Step& step, int half) {
  return step.item.position + tile_row(half);
}

template <class Block>
ST_DEVICE Slots run_mask_function(const AttentionParams& params, const Step& step) {
  const i32 sequence = step.item.sequence;
  const i32 head = step.item.head;
  const i32 key = step.key;
  const i32 positions[2] = {query_position(step, 0), query_position(step, 1)};
  Slots allowed{};
  ST_UNROLL
  for (int i = 0; i < Block::kKeys / 2; ++i) {
    if (Block::Functions::mask(params.tables, sequence, head, positions[i % 2],
                               key + slot_column(i / 2))) {
      allowed.of_row[i % 2] |= 1U << i / 2;
    }
  }
  return allowed;
}

template <class Block>
ST_DEVICE Slots visible_slots(const AttentionParams& params, const Step& step) {
  const int column_shift = params.visibility.blocks.column_shift;
  const u32 full = slots_of_blocks(step.full, column_shift);
  Slots visible{{full, full}};
  if constexpr (Block::Functions::kHasMask) {
    const u32 partial = slots_of_blocks(step.visited & ~step.full, column_shift);
    if (partial != 0) {
      const Slots allowed = run_mask_function<Block>(params, step);
      visible = {{full | (partial & allowed.of_row[0]), full | (partial & allowed.of_row[1])}};
    }
  }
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

/// Within 2e-6 of the result. The exponential form alone cancels near zero.
ST_DEVICE float precise_tanh(float x) {
  const float square = x * x;
  const float near_zero = x + x * square * (square * (2.0F / 15) - 1.0F / 3);
  const float elsewhere = 1 - 2 * ptx::reciprocal(ptx::exp2(x * (2 * kLog2E)) + 1);
  return square < 1.0F / 36 ? near_zero : elsewhere;
}

/// Whether scores are in their logits' order already, so that the scale can wait for the
/// multiply-add in front of the exponential.
template <class Block>
inline constexpr bool kScalesLate =
    Block::kScaling == Scaling::kPositive && !Block::Functions::kHasScore;

/// What turns the results of `transform_scores` into base-2 logits. It is positive.
template <class Block>
ST_DEVICE float late_scale(const AttentionParams& params) {
  return kScalesLate<Block> ? params.scale * kLog2E : kLog2E;
}

template <class Block>
ST_DEVICE void transform_scores(float (&scores)[Block::kKeys / 2], const AttentionParams& params,
                                const Step& step) {
  if constexpr (Block::kScaling == Scaling::kSoftcap) {
    const float scale = params.scale * ptx::reciprocal(params.softcap);
    ST_UNROLL
    for (float& score : scores) score = params.softcap * precise_tanh(score * scale);
  } else if constexpr (!kScalesLate<Block>) {
    ST_UNROLL
    for (float& score : scores) score *= params.scale;
  }
  if constexpr (Block::Functions::kHasScore) {
    const i32 sequence = step.item.sequence;
    const i32 head = step.item.head;
    const i32 key = step.key;
    const i32 positions[2] = {query_position(step, 0), query_position(step, 1)};
    ST_UNROLL
    for (int i = 0; i < Block::kKeys / 2; ++i) {
      scores[i] = Block::Functions::score(params.tables, scores[i], sequence, head,
                                          positions[i / 2 % 2], key + slot_column(column_slot(i)));
    }
  }
}

}  // namespace sparsetile::attn
