#pragma once

// Fills a stage of a scoring kernel with keys and their scales. On Hopper one warp fills it all.

#include "core/arithmetic.h"
#include "device/pipeline.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/copy_word.cuh"
#include "device/slab.cuh"
#include "indexer/kernels/rows.cuh"
#include "indexer/kernels/vectors.cuh"

namespace sparsetile::indexer {

inline constexpr int kPrefetchBytes = 32 << 10;

struct Slot {
  /// -1 for an absent key.
  i32 page;
  i32 token;
};

/// An entry of the block table as it was loaded, so that nothing waits for it before it is used.
struct TableEntry {
  u32 low;
  u32 high;
};

/// The keys of one stage, which are `blocks` blocks of one sequence.
template <class Shape>
class StageLoader {
 public:
  ST_DEVICE StageLoader(const ScoreParams& params, i32 sequence, i32 first_block, i32 blocks)
      : keys_(params.keys),
        sequence_(sequence),
        first_(first_block * kBlockKeys),
        count_(blocks * kBlockKeys),
        existing_(least(count_, params.rows.columns - first_)) {}

  /// With the copy engine. A lane looks after runs of keys, each within one box and so one page.
  /// The box of an absent page lies outside the tensor, and comes as zeros. `acquire` waits for
  /// the stage.
  template <class Acquire>
  ST_DEVICE void load_boxes(u8* stage, KeyScale* scales, u32 barrier,
                            const Acquire& acquire) const {
    constexpr int kRoundKeys = kMinBoxRows * device::kWarpThreads;
    constexpr int kRounds = ceil_div(Shape::kStageBlocks * kBlockKeys, kRoundKeys);
    const auto key_in = [](int round) {
      return round * kRoundKeys + device::lane_index() * kMinBoxRows;
    };
    Slot slots[kRounds];
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) slots[round] = slot_of(key_in(round));
    acquire();
    if (device::lane_index() == 0) {
      ptx::mbarrier_expect_bytes(barrier, count_ * Shape::kSlabs * device::kSlabRowBytes);
    }
    KeyScale loaded[kRounds][kMinBoxRows];
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_in(round);
      if (key < count_ && (key & (keys_.box_rows - 1)) == 0) {
        load_box(ptx::shared_address(stage), key, slots[round], barrier);
      }
      load_scales(loaded[round], slots[round], existing_ - key);
    }
    ST_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (key_in(round) >= count_) continue;
      ST_UNROLL
      for (int i = 0; i < kMinBoxRows; ++i) scales[key_in(round) + i] = loaded[round][i];
    }
  }

  /// With plain loads, for any layout. A lane looks up one key of each 32.
  ST_DEVICE void copy_rows(u8* stage, KeyScale* scales) const {
    ST_NO_UNROLL
    for (int first = 0; first < count_; first += device::kWarpThreads) {
      copy_run<device::kWarpThreads>(stage, scales, first, slot_of(first + device::lane_index()));
    }
    ptx::fence_async_proxy();
  }

  /// With `cp.async` where the layout allows it: the kCount keys from `first` on. Lane `i` has the
  /// slot of key `first + i % kCount`.
  template <int kCount>
  ST_DEVICE void start_rows(u8* stage, KeyScale* scales, int first, const Slot& mine) const {
    const Vectors& vectors = keys_.vectors;
    if (first >= count_) return;
    if (vectors.access < device::kPieceBytes) return copy_run<kCount>(stage, scales, first, mine);
    const int lane = device::lane_index();
    const int piece = lane % 8;
    const u64 offset = mine.page * vectors.strides[1] + mine.token * vectors.strides[2];
    const u32 present = ptx::ballot(mine.page >= 0) >> lane / 8;
    const u32 target = ptx::shared_address(stage) + slab_offset(first, 0);
    ST_UNROLL
    for (int ahead = 0; ahead < kCount; ahead += 4) {
      const int row = ahead + lane / 8;
      const auto source =
          static_cast<i64>(u64{ptx::shuffle(static_cast<u32>(offset >> 32), row)} << 32 |
                           ptx::shuffle(static_cast<u32>(offset), row));
      ST_UNROLL
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        const int byte = slab * device::kSlabRowBytes + piece * device::kPieceBytes;
        ptx::copy_async(
            target + slab * device::kSlabBytes + first % kBlockKeys * device::kSlabRowBytes +
                device::piece_offset(row, piece),
            vectors.data + byte + source, (present >> ahead & 1) != 0 && byte < vectors.bytes);
      }
    }
    if (lane < kCount) start_scale(scales[first + lane], mine);
  }

  /// A hint to bring one key into L2.
  ST_DEVICE void prefetch(const Slot& slot) const {
    const Vectors& vectors = keys_.vectors;
    if (slot.page < 0) return;
    const u8* row =
        vectors.data + (slot.page * vectors.strides[1] + slot.token * vectors.strides[2]);
    ST_NO_UNROLL
    for (int byte = 0; byte < vectors.bytes; byte += device::kSlabRowBytes)
      ptx::prefetch(row + byte);
  }

  ST_DEVICE TableEntry entry_of(int key) const {
    TableEntry entry{};
    const device::View<2>& table = keys_.table;
    if (key >= existing_ || table.data == nullptr) return entry;
    const bool wide = table.type == device::Scalar::kInt64;
    const u32* words =
        static_cast<const u32*>(table.data) +
        device::offset_of(table, sequence_, keys_.page_size.divide(first_ + key)) * (wide ? 2 : 1);
    entry.low = words[0];
    if (wide) entry.high = words[1];
    return entry;
  }

  ST_DEVICE Slot slot_of(int key, const TableEntry& entry) const {
    const i32 column = first_ + key;
    if (key >= existing_) return {-1, 0};
    if (keys_.table.data == nullptr) return {0, column};
    const bool exists = entry.high == 0 && entry.low < static_cast<u32>(keys_.pages);
    return {exists ? static_cast<i32>(entry.low) : -1,
            static_cast<i32>(keys_.page_size.remainder(column))};
  }

 private:
  ST_DEVICE Slot slot_of(int key) const { return slot_of(key, entry_of(key)); }

  ST_DEVICE static u32 slab_offset(int key, int slab) {
    return (key / kBlockKeys * Shape::kSlabs + slab) * device::kSlabBytes;
  }

  ST_DEVICE void load_box(u32 stage, int key, const Slot& slot, u32 barrier) const {
    const u64 policy = keys_.reused ? ptx::kEvictNormal : ptx::kEvictFirst;
    ST_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      const int column = slab * device::kSlabRowBytes / Shape::kNumberBytes;
      ptx::tensor_load(stage + slab_offset(key, slab) + key % kBlockKeys * device::kSlabRowBytes,
                       keys_.map, {{0, 0, slot.page, slot.token, column}}, barrier, policy);
    }
  }

  /// The kCount keys from `first` on, whose slots the lanes hold, with plain loads.
  template <int kCount>
  ST_DEVICE void copy_run(u8* stage, KeyScale* scales, int first, const Slot& mine) const {
    KeyScale loaded[1];
    load_scales(loaded, mine, 1);
    ST_NO_UNROLL
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      if (keys_.vectors.access >= 4) {
        copy_slab_rows<4, kCount>(stage, first, slab, mine);
      } else {
        copy_slab_rows<1, kCount>(stage, first, slab, mine);
      }
    }
    if (device::lane_index() < kCount) scales[first + device::lane_index()] = loaded[0];
  }

  /// Eight lanes take a row.
  template <int kAccess, int kCount>
  ST_DEVICE void copy_slab_rows(u8* stage, int first, int slab, const Slot& mine) const {
    // The portable kernel's registers hold its queries.
    constexpr int kBatch = kAccess == 1 ? 1 : device::kIsHopper ? 8 : 2;
    const Vectors& vectors = keys_.vectors;
    const int piece = device::lane_index() % 8;
    ST_NO_UNROLL
    for (int row = device::lane_index() / 8; row < kCount; row += 4 * kBatch) {
      device::Words4 pieces[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Slot slot{ptx::shuffle(mine.page, row + 4 * i),
                        ptx::shuffle(mine.token, row + 4 * i)};
        pieces[i] = load_piece<kAccess, Shape::kNumberBytes>(
            vectors, slot.page * vectors.strides[1] + slot.token * vectors.strides[2],
            slab * device::kSlabRowBytes + piece * device::kPieceBytes, slot.page >= 0);
      }
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int key = first + row + 4 * i;
        const u32 offset = slab_offset(key, slab) + device::piece_offset(key % kBlockKeys, piece);
        *reinterpret_cast<device::Words4*>(stage + offset) = pieces[i];
      }
    }
  }

  ST_DEVICE i64 scale_offset(const Slot& slot) const {
    return slot.page * keys_.vectors.strides[1] + slot.token * keys_.scale_stride;
  }

  ST_DEVICE static float bias_of(bool present) {
    return ptx::bits_to_float(present ? 0 : kMinusInfinityBits);
  }

  ST_DEVICE void start_scale(KeyScale& scale, const Slot& slot) const {
    if (keys_.scales_are_words) {
      scale.bias = bias_of(slot.page >= 0);
      ptx::copy_word_async(ptx::shared_address(&scale.scale), keys_.scales + scale_offset(slot),
                           slot.page >= 0);
    } else {
      KeyScale loaded[1];
      load_scales(loaded, slot, 1);
      scale = loaded[0];
    }
  }

  /// Those of the keys from `slot` on, of which at most `existing` do exist.
  template <int kCount>
  ST_DEVICE void load_scales(KeyScale (&scales)[kCount], const Slot& slot, int existing) const {
    const int present = slot.page < 0 ? 0 : existing;
    const i64 offset = scale_offset(slot);
    const auto address = [&](int i) { return keys_.scales + (offset + i * keys_.scale_stride); };
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scales[i] = {1, bias_of(i < present)};
      if (i < present && keys_.scales_are_words) {
        scales[i].scale = *reinterpret_cast<const float*>(address(i));
      }
    }
    if (keys_.scales == nullptr || keys_.scales_are_words) return;
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < present) scales[i].scale = assemble_scale(address(i));
    }
  }

  /// For 16-bit scales, and for float32 ones that are not aligned.
  ST_DEVICE float assemble_scale(const u8* bytes) const {
    const auto low = static_cast<u16>(bytes[0] | bytes[1] << 8);
    if (keys_.scale_type == device::Scalar::kBFloat16) {
      return ptx::widen<device::Half::kBFloat16>(low);
    }
    if (keys_.scale_type == device::Scalar::kFloat16)
      return ptx::widen<device::Half::kFloat16>(low);
    return ptx::bits_to_float(low | bytes[2] << 16 | static_cast<u32>(bytes[3]) << 24);
  }

  const Keys& keys_;
  i32 sequence_;
  i32 first_;
  i32 count_;
  /// Less than `count_` at the end of a row.
  i32 existing_;
};

/// Memory would be idle while the blocks work out their schedule. So they ask for the first keys of
/// every sequence, which some block is likely to need. The last kThreads of a block's `2 *
/// kThreads` do it, as they seldom have a row to describe.
template <class Shape, int kThreads>
ST_DEVICE void prefetch_first_keys(const ScoreParams& params) {
  constexpr int kBlocks = ceil_div(kPrefetchBytes, Shape::kSlabs * device::kSlabBytes);
  constexpr int kRounds = ceil_div(kBlocks * kBlockKeys, kThreads);
  const i32 sequences = params.keys.cold_sequences;
  const int thread = ptx::thread_index() - kThreads;
  if (sequences == 0 || thread < 0) return;
  const StageLoader<Shape> loader(params, ptx::block_index() % sequences,
                                  ptx::block_index() / sequences * kBlocks, kBlocks);
  TableEntry entries[kRounds];
  ST_UNROLL
  for (int i = 0; i < kRounds; ++i) entries[i] = loader.entry_of(thread + i * kThreads);
  ST_UNROLL
  for (int i = 0; i < kRounds; ++i)
    loader.prefetch(loader.slot_of(thread + i * kThreads, entries[i]));
}

}  // namespace sparsetile::indexer
