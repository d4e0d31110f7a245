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

  /// For any layout. A lane looks up one key of each 32, a round before its copy.
  template <class Acquire>
  ST_DEVICE void copy_rows(u8* stage, KeyScale* scales, const Acquire& acquire) const {
    constexpr int kLanes = device::kWarpThreads;
    const int lane = device::lane_index();
    prefetch_entry(lane * (Shape::kStageBlocks * kBlockKeys / kLanes));
    TableEntry entry = entry_of(lane);
    acquire();
    ST_NO_UNROLL
    for (int first = 0; first < count_; first += kLanes) {
      const Slot slot = slot_of(first + lane, entry);
      entry = entry_of(first + kLanes + lane);
      start_rows<kLanes>(stage, scales, first, slot);
    }
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
  }

  /// With `cp.async` where the layout allows it: the kCount keys from `first` on. Lane `i` has the
  /// slot of key `first + i % kCount`.
  template <int kCount>
  ST_DEVICE void start_rows(u8* stage, KeyScale* scales, int first, const Slot& mine) const {
    const Vectors& vectors = keys_.vectors;
    if (first >= count_) return;
    if (vectors.access == device::kPieceBytes) {
      start_pieces<kCount>(stage, first, mine);
    } else if (vectors.access == sizeof(u32)) {
      start_words<kCount>(stage, first, mine);
    } else {
      copy_bytes<kCount>(stage, first, mine);
    }
    if (device::lane_index() < kCount) start_scale(scales[first + device::lane_index()], mine);
  }

  /// A hint to bring one key into L2.
  ST_DEVICE void prefetch(const Slot& slot) const {
    const Vectors& vectors = keys_.vectors;
    if (slot.page < 0) return;
    const u8* row = vectors.data + offset_of(slot);
    ST_NO_UNROLL
    for (int byte = 0; byte < vectors.bytes; byte += device::kSlabRowBytes)
      ptx::prefetch(row + byte);
  }

  /// The same for its entry of the table.
  ST_DEVICE void prefetch_entry(int key) const {
    if (has_entry(key)) ptx::prefetch(entry_words(key));
  }

  ST_DEVICE TableEntry entry_of(int key) const {
    TableEntry entry{};
    if (!has_entry(key)) return entry;
    const u32* words = entry_words(key);
    entry.low = words[0];
    if (entries_are_wide()) entry.high = words[1];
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

  ST_DEVICE bool has_entry(int key) const { return key < existing_ && keys_.table.data != nullptr; }
  ST_DEVICE bool entries_are_wide() const { return keys_.table.type == device::Scalar::kInt64; }

  ST_DEVICE const u32* entry_words(int key) const {
    return static_cast<const u32*>(keys_.table.data) +
           device::offset_of(keys_.table, sequence_, keys_.page_size.divide(first_ + key)) *
               (entries_are_wide() ? 2 : 1);
  }

  ST_DEVICE i64 offset_of(const Slot& slot) const {
    return slot.page * keys_.vectors.strides[1] + slot.token * keys_.vectors.strides[2];
  }

  ST_DEVICE static i64 offset_in_lane(u64 offset, int lane) {
    return static_cast<i64>(u64{ptx::shuffle(static_cast<u32>(offset >> 32), lane)} << 32 |
                            ptx::shuffle(static_cast<u32>(offset), lane));
  }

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

  /// Eight lanes take a row.
  template <int kCount>
  ST_DEVICE void start_pieces(u8* stage, int first, const Slot& mine) const {
    const Vectors& vectors = keys_.vectors;
    const int lane = device::lane_index();
    const int piece = lane % 8;
    const i64 offset = offset_of(mine);
    const u32 present = ptx::ballot(mine.page >= 0) >> lane / 8;
    const u32 target = ptx::shared_address(stage) + slab_offset(first, 0);
    ST_UNROLL
    for (int ahead = 0; ahead < kCount; ahead += 4) {
      const int row = ahead + lane / 8;
      const i64 source = offset_in_lane(offset, row);
      ST_UNROLL
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        const int byte = slab * device::kSlabRowBytes + piece * device::kPieceBytes;
        ptx::copy_async(
            target + slab * device::kSlabBytes + first % kBlockKeys * device::kSlabRowBytes +
                device::piece_offset(row, piece),
            vectors.data + byte + source, (present >> ahead & 1) != 0 && byte < vectors.bytes);
      }
    }
  }

  /// The warp takes a row, so that memory still sees one request for it.
  template <int kCount>
  ST_DEVICE void start_words(u8* stage, int first, const Slot& mine) const {
    // The portable kernel's registers hold its queries.
    constexpr int kBatch = device::kIsHopper ? 8 : 2;
    const Vectors& vectors = keys_.vectors;
    const int lane = device::lane_index();
    const i64 offset = offset_of(mine);
    const u32 present = ptx::ballot(mine.page >= 0);
    const u32 target = ptx::shared_address(stage) + slab_offset(first, 0) +
                       first % kBlockKeys * device::kSlabRowBytes + lane % 4 * sizeof(u32);
    ST_NO_UNROLL
    for (int batch = 0; batch < kCount / kBatch; ++batch) {
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int row = batch * kBatch + i;
        const i64 source = offset_in_lane(offset, row);
        ST_UNROLL
        for (int slab = 0; slab < Shape::kSlabs; ++slab) {
          const int byte = slab * device::kSlabRowBytes + lane * int{sizeof(u32)};
          ptx::copy_word_async(
              target + slab * device::kSlabBytes + device::piece_offset(row, lane / 4),
              vectors.data + byte + source, (present >> row & 1) != 0 && byte < vectors.bytes);
        }
      }
    }
  }

  /// With plain loads. Eight lanes take a row.
  template <int kCount>
  ST_DEVICE void copy_bytes(u8* stage, int first, const Slot& mine) const {
    const int piece = device::lane_index() % 8;
    ST_NO_UNROLL
    for (int row = device::lane_index() / 8; row < kCount; row += 4) {
      const Slot slot{ptx::shuffle(mine.page, row), ptx::shuffle(mine.token, row)};
      const int key = first + row;
      ST_NO_UNROLL
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        const u32 offset = slab_offset(key, slab) + device::piece_offset(key % kBlockKeys, piece);
        *reinterpret_cast<device::Words4*>(stage + offset) = load_piece<1, Shape::kNumberBytes>(
            keys_.vectors, offset_of(slot),
            slab * device::kSlabRowBytes + piece * device::kPieceBytes, slot.page >= 0);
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

/// After the schedule a block would wait for its queries and weights, and for its part of the
/// table. So the blocks ask for all of those between them.
ST_DEVICE void prefetch_small_inputs(const ScoreParams& params, int thread) {
  constexpr int kFetchBytes = 64;
  const Keys& keys = params.keys;
  const Place place = place_of(params.rows, ptx::block_index() % params.rows.count);
  const Vectors& q = params.q;
  if (const int head = thread / 2, byte = thread % 2 * kFetchBytes;
      head < params.heads && byte < q.bytes && q.access > 1) {
    const int weight_bytes = params.weights.type == device::Scalar::kFloat32 ? 4 : 2;
    ptx::prefetch(q.data + place.batch * q.strides[0] + place.query * q.strides[1] +
                  head * q.strides[2] + byte);
    ptx::prefetch(static_cast<const u8*>(params.weights.data) +
                  device::offset_of(params.weights, place.batch, place.query, head) * weight_bytes);
  }
  const i32 sequences = keys.cold_sequences;
  const int entry_bytes = keys.table.type == device::Scalar::kInt64 ? 8 : 4;
  const i32 piece =
      thread * most(ptx::block_count() / sequences, 1) + ptx::block_index() / sequences;
  const i32 entry = piece * (kFetchBytes / entry_bytes);
  if (static_cast<u32>(entry) >= keys.page_size.divide(params.rows.columns)) return;
  ptx::prefetch(static_cast<const u8*>(keys.table.data) +
                device::offset_of(keys.table, ptx::block_index() % sequences, entry) * entry_bytes);
}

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
  if constexpr (device::kIsHopper) {
    if (thread == 0 && params.keys.box_rows > 0) ptx::prefetch_map(params.keys.map);
    prefetch_small_inputs(params, thread);
  }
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
