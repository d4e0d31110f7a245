#pragma once

// A warp's queries in its registers, as the right operand of `mma`. A key then costs one read of
// shared memory for all the warp's heads.

#include "device/ptx/fp8.cuh"
#include "device/ptx/pairs.cuh"
#include "device/warp_tile.cuh"
#include "indexer/kernels/epilogue.cuh"
#include "indexer/kernels/vectors.cuh"

namespace sparsetile::indexer {

template <class Shape>
class WarpQueries {
 public:
  /// Loads the heads from `first_head` on of `rows` queries from `first` on. `staging` is the
  /// warp's own shared memory.
  ST_DEVICE void load(const ScoreParams& params, const Place& first, i32 rows, int first_head,
                      device::Words4* staging) {
    constexpr int kLoads = ceil_div(Shape::kLaneHeads, 8);
    float loaded[kLoads];
    ST_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int slot = (8 * i + device::lane_index() / 4) % Shape::kLaneHeads;
      const Head head = head_of(quad_lane(), slot, first_head);
      loaded[i] = head.query < rows && head.number < params.heads
                      ? device::load_float(params.weights, first.batch, first.query + head.query,
                                           head.number)
                      : 0;
    }
    device::Words4 pieces[kTiles][kFours];
    if (params.q.access == 16) {
      load_pieces<16>(pieces, params, first, rows, first_head);
    } else {
      load_pieces<1>(pieces, params, first, rows, first_head);
    }
    ST_UNROLL
    for (int i = 0; i < kTiles * kFours; ++i) {
      ptx::sync_warp();
      staging[device::lane_index()] = pieces[i / kFours][i % kFours];
      ptx::sync_warp();
      u32 words[4];
      ptx::load_matrices(words, ptx::shared_address(staging + device::lane_index()));
      ST_UNROLL
      for (int j = 0; j < 4; ++j) place(words[j], i / kFours, i % kFours * 4 + j);
    }
    ST_UNROLL
    for (int slot = 0; slot < Shape::kLaneHeads; ++slot) {
      weights[slot] = ptx::shuffle(loaded[slot / 8], slot % 8 * 4 + quad_lane()) * kWeightFactor;
    }
  }

  /// Multiplies the 16 keys from row `first` on of a block's slabs.
  ST_DEVICE void multiply(float (&products)[Shape::kColumns / 2], u32 slabs, int first) const {
    device::clear(products);
    ST_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      u32 keys[4];
      device::load_a<ptx::Major::kK>(keys, slabs, first, step);
      if constexpr (Shape::kWidens) {
        ST_UNROLL
        for (int piece = 0; piece < 2; ++piece) {
          const u32 upper = keys[2 * piece];
          const u32 lower = keys[2 * piece + 1];
          const u32 wide[4] = {widen_small<0>(upper), widen_small<0>(lower), widen_small<2>(upper),
                               widen_small<2>(lower)};
          ptx::mma<Shape::kHalf>(products, wide, operand_[2 * step + piece]);
        }
      } else if constexpr (Shape::kIsFp8) {
        ptx::mma_e4m3(products, keys, operand_[step]);
      } else {
        ptx::mma<Shape::kHalf>(products, keys, operand_[step]);
      }
    }
  }

  /// Of this thread's columns, as the epilogue takes them.
  float weights[Shape::kLaneHeads];

 private:
  /// Eight heads each.
  static constexpr int kTiles = Shape::kColumns / 8;
  /// Runs of four pieces in a head.
  static constexpr int kFours = 2 * Shape::kSlabs;
  static constexpr int kKeySteps = Shape::kSlabs * device::kSlabSteps;
  /// A half, and what widen_small leaves out.
  static constexpr float kWeightFactor = Shape::kWidens ? 0x1p7F : 0.5F;

  struct Head {
    int query;
    int number;
  };

  ST_DEVICE static Head head_of(int lane_in_quad, int slot, int first_head) {
    return {lane_in_quad / Shape::kQueryLanes,
            first_head + lane_in_quad % Shape::kQueryLanes * Shape::kLaneHeads + slot};
  }

  /// Two e4m3 numbers of a word as float16. Moved into its low exponent bits, each is exactly 2^-8
  /// times its value.
  template <int kFirst>
  ST_DEVICE static u32 widen_small(u32 word) {
    return (ptx::extend_bytes<kFirst>(word) << 7) & 0xBF80BF80;
  }

  /// Lane `8 * m + n` takes the `m`th of each four pieces of each tile's `n`th column.
  template <int kAccess>
  ST_DEVICE static void load_pieces(device::Words4 (&pieces)[kTiles][kFours],
                                    const ScoreParams& params, const Place& first, i32 rows,
                                    int first_head) {
    const Vectors& q = params.q;
    const int lane = device::lane_index();
    const Head head = head_of(lane % 8 / 2, lane % 2, first_head);
    const i64 origin = first.batch * q.strides[0] + (first.query + head.query) * q.strides[1];
    ST_UNROLL
    for (int i = 0; i < kTiles * kFours; ++i) {
      const int number = head.number + i / kFours * 2;
      pieces[i / kFours][i % kFours] = load_piece<kAccess, Shape::kNumberBytes>(
          q, origin + number * q.strides[2], (i % kFours * 4 + lane / 8) * device::kPieceBytes,
          head.query < rows && number < params.heads);
    }
  }

  /// Puts this thread's word of a piece where the same word of a key will meet it.
  ST_DEVICE void place(u32 word, int tile, int piece) {
    if constexpr (Shape::kWidens) {
      operand_[piece][2 * tile] = ptx::widen_e4m3(static_cast<u16>(word));
      operand_[piece][2 * tile + 1] = ptx::widen_e4m3(static_cast<u16>(word >> 16));
    } else {
      operand_[piece / 2][2 * tile + piece % 2] = word;
    }
  }

  u32 operand_[kKeySteps * (Shape::kWidens ? 2 : 1)][2 * kTiles];
};

}  // namespace sparsetile::indexer
