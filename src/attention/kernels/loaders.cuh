#pragma once

// The ways of filling a tile. A loader type has two functions, which a whole warp calls:
//
//   load_queries<Landing>(params, item, buffer, ring, number)
//   load_keys<Landing>(params, source, step, column, buffer, ring, number)
//
// Each acquires stage `number` of the ring, fills it, and makes kArrivals arrivals on its barrier.
// Columns past the last and keys that do not exist become zeros. Such keys are never read, since
// 0 x NaN is NaN. The warp calls `prepare(map)` before all that, and `finish()` after.

#include "attention/kernels/block.cuh"
#include "attention/kernels/pages.cuh"
#include "attention/kernels/results.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/copy_word.cuh"

namespace sparsetile::attn {

/// Where one of a step's keys lies, in any form of the call.
ST_DEVICE KeyPlace find_key(const PageTable& pages, const Step& step, int key) {
  if (key >= step.count) return {};
  if (is_paged(pages)) return find_in_pages(pages, step.item.sequence, step.key + key);
  return {step.item.batch, step.item.key_row + step.key + key};
}

/// Loads by the copy engine. For boxes of R rows its map is [1, places, R, H, columns], where index
/// (place, i) names the `i`th row from a place in memory. A box that starts at i = R - count thus
/// leaves the map after `count` rows, and the engine writes the zeros, wherever in a tensor or a
/// page a sequence ends.
struct TensorLoader {
  static constexpr int kArrivals = 1;
  static constexpr int kRegisters = 40;

  template <class Landing, class Ring>
  ST_DEVICE static void load_queries(const AttentionParams& params, const Item& item, u8* buffer,
                                     const Ring& ring, u32 number) {
    const Packing packing = item.packing;
    const Spacing& spacing = params.q.spacing;
    int lead = mask::least<int>(params.q.box_rows, packing.queries) - packing.query(item.rows);
    // The tensor's next rows then stand for the zeros. Their results are never stored.
    if (place_of(spacing, item.batch, item.row - lead) < 0) lead = item.row;
    const u32 barrier = open(ring, number, Landing::kSlabs * packing.queries * packing.heads);
    if (lane_index() < Landing::kSlabs) {
      ptx::tensor_load(ptx::shared_address(buffer) + Landing::offset(lane_index()),
                       packing.heads == 1 ? params.q.map : params.packed_q,
                       {0, place_of(spacing, item.batch, item.row - lead), lead, item.head,
                        lane_index() * kSlabColumns},
                       barrier, ptx::kEvictFirst);
    }
    ring.publish(number);
  }

  /// Two lanes share each box of rows, so that a row's first slabs are asked for together.
  template <class Landing, class Ring>
  ST_DEVICE static void load_keys(const AttentionParams& params, const Source& source,
                                  const Step& step, int column, u8* buffer, const Ring& ring,
                                  u32 number) {
    const int first = lane_index() / 2 * params.box_keys;
    const KeyPlace key = find_key(params.pages, step, first);
    const int lead = source.box_rows - clamp(step.count - first, 0, source.box_rows);
    const int place = key.page < 0 ? 0 : place_of(source.spacing, key.page, key.row - lead);
    // Only a step's one short box can start before the tensor.
    const bool copies = ptx::ballot(place < 0) != 0;
    const int head = step.item.kv_head;
    const u64 policy = step.item.passes_through ? ptx::kEvictFirst : ptx::kEvictNormal;
    const u32 target = ptx::shared_address(buffer) + first * kSlabRowBytes;
    const u32 barrier =
        open(ring, number, Landing::kSlabs * (Landing::kRows - (copies ? params.box_keys : 0)));
    if (first < Landing::kRows && place >= 0) {
      ST_NO_UNROLL
      for (int slab = lane_index() % 2; slab < Landing::kSlabs; slab += 2) {
        ptx::tensor_load(
            target + Landing::offset(slab), source.map,
            {key.page < 0 ? 1 : 0, place, lead, head, column + slab * Landing::kColumns}, barrier,
            policy);
      }
    }
    if (copies) copy_short_box<Landing>(params, source, step, column, buffer);
    ring.publish(number);
  }

  template <class Map>
  ST_DEVICE static void prepare(const Map& map) {
    ptx::prefetch_map(map);
  }
  ST_DEVICE static void finish() {}

 private:
  ST_DEVICE static int place_of(const Spacing& spacing, int batch, int row) {
    return batch * spacing.batch + row * spacing.row;
  }

  /// For a sequence that ends within the tensor's first R rows. A map that reached before the
  /// tensor would serve it, but the engine reads a map's start to make zeros, and may fault there.
  template <class Landing>
  ST_DEVICE static void copy_short_box(const AttentionParams& params, const Source& source,
                                       const Step& step, int column, u8* buffer) {
    constexpr int kRowLanes = kSlabRowBytes / kPieceBytes;
    const int first = step.count & -params.box_keys;
    const KeyPlace key = find_key(params.pages, step, first);
    const u8* box =
        static_cast<const u8*>(source.view.data) +
        offset_of(source.view, key.page, key.row, step.item.kv_head) * Landing::kElementBytes;
    const int piece = lane_index() % kRowLanes;
    ST_NO_UNROLL
    for (int row = lane_index() / kRowLanes; row < params.box_keys;
         row += kWarpThreads / kRowLanes) {
      const int row_bytes = first + row < step.count ? source.columns * Landing::kElementBytes : 0;
      const u8* from = box + row * source.view.strides[1] * Landing::kElementBytes;
      const u32 target = ptx::shared_address(buffer) + piece_offset(first + row, piece);
      ST_UNROLL
      for (int slab = 0; slab < Landing::kSlabs; ++slab) {
        const int byte =
            column * Landing::kElementBytes + slab * kSlabRowBytes + piece * kPieceBytes;
        ptx::copy_start_async(target + Landing::offset(slab), byte < row_bytes ? from + byte : box,
                              clamp(row_bytes - byte, 0, kPieceBytes));
      }
    }
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
  }

  template <class Ring>
  ST_DEVICE static u32 open(const Ring& ring, u32 number, int slab_rows) {
    ring.acquire(number);
    if (lane_index() == 0) {
      ptx::mbarrier_expect_bytes(ring.full_barrier(number), slab_rows * kSlabRowBytes);
    }
    ptx::sync_warp();
    return ring.full_barrier(number);
  }
};

/// Loads from any address, with any strides and from pages of any size: by cp.async in the source's
/// units, or without units, much more slowly, through registers. Each lane finds one of 32 rows.
struct CopyLoader {
  static constexpr int kArrivals = kWarpThreads;
  static constexpr int kRegisters = 56;

  template <class Landing, class Ring>
  ST_DEVICE static void load_queries(const AttentionParams& params, const Item& item, u8* buffer,
                                     const Ring& ring, u32 number) {
    const View<4>& view = params.q.view;
    const i64 first = offset_of(view, item.batch, item.row, item.head);
    load<Landing>(params.q, 0, buffer, ring, number, [&](int held) {
      const int row = first_strip<Landing::kRows>(item) * kWarpRows + held;
      return row < item.rows ? address<Landing>(view, first + row_offset(view, item.packing, row))
                             : kAbsent;
    });
  }

  template <class Landing, class Ring>
  ST_DEVICE static void load_keys(const AttentionParams& params, const Source& source,
                                  const Step& step, int column, u8* buffer, const Ring& ring,
                                  u32 number) {
    const auto find = [&](int key) {
      const KeyPlace place = find_key(params.pages, step, key);
      return place.page < 0
                 ? kAbsent
                 : address<Landing>(source.view, offset_of(source.view, place.page, place.row,
                                                           step.item.kv_head));
    };
    // On Hopper the copy engine takes such keys.
    if (!kIsHopper && source.unit == kPieceBytes && params.box_keys % kBoxRows == 0) {
      const Rows boxes{find(lane_index() * kBoxRows), column, buffer};
      ring.acquire(number);
      copy_boxes<Landing>(source, boxes, step.count, uniform<u32>(step.item.passes_through) != 0);
      ptx::arrive_after_copies(ring.full_barrier(number));
    } else {
      load<Landing>(source, column, buffer, ring, number, find);
    }
  }

  ST_DEVICE static void prepare(const TensorMap& /*map*/) {}
  /// The arrivals of a thread's copies must not outlive it.
  ST_DEVICE static void finish() { ptx::wait_for_copies(); }

 private:
  /// In place of a row's address.
  static constexpr u64 kAbsent = u64{1} << 60;
  /// The swizzle's period.
  static constexpr int kRowsAtOnce = 8;

  static constexpr int kBoxRows = 16;

  template <class Landing>
  ST_DEVICE static u64 address(const View<4>& view, i64 offset) {
    return reinterpret_cast<u64>(view.data) + offset * Landing::kElementBytes;
  }

  struct Row {
    u32 low;
    u32 high;

    ST_DEVICE bool exists() const { return high != kAbsent >> 32; }
    ST_DEVICE const u8* at(i64 byte) const {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes trade addresses as numbers
      return reinterpret_cast<const u8*>((u64{high} << 32 | low) + byte);
    }
  };

  /// Some rows of a tile, each known to one lane.
  struct Rows {
    u64 own;     // the address of this lane's row
    int column;  // the tile's first
    u8* target;

    ST_DEVICE Row operator[](int row) const {
      return {ptx::shuffle(static_cast<u32>(own), row),
              ptx::shuffle(static_cast<u32>(own >> 32), row)};
    }
  };

  template <class Landing>
  static constexpr int kRun = mask::least(Landing::kRows, kWarpThreads);

  template <class Landing, class Ring, class Find>
  ST_DEVICE static void load(const Source& source, int column, u8* buffer, const Ring& ring,
                             u32 number, Find find) {
    // A look-up between the copies would queue behind them.
    constexpr int kRuns = Landing::kRows / kRun<Landing>;
    u64 found[kRuns];
    ST_UNROLL
    for (int run = 0; run < kRuns; ++run) found[run] = find(run * kWarpThreads + lane_index());
    ring.acquire(number);
    ST_NO_UNROLL
    for (int first = 0; first < Landing::kRows; first += kWarpThreads) {
      const Rows rows{found[0], column, buffer + first * kSlabRowBytes};
      ST_UNROLL
      for (int run = 1; run < kRuns; ++run) found[run - 1] = found[run];
      if (source.unit == kPieceBytes) {
        copy_units<Landing, kPieceBytes>(source, rows);
      } else if (source.unit == sizeof(u64)) {
        copy_units<Landing, sizeof(u64)>(source, rows);
      } else if (source.unit == sizeof(u32)) {
        copy_units<Landing, sizeof(u32)>(source, rows);
      } else {
        copy_elements<Landing>(source, rows);
      }
    }
    if (source.unit != 0) {
      ptx::arrive_after_copies(ring.full_barrier(number));
    } else {
      ptx::fence_async_proxy();
      ptx::mbarrier_arrive(ring.full_barrier(number));
    }
  }

  /// Neighbouring lanes copy a slab's 128 bytes of one row.
  template <class Landing, int kUnit>
  ST_DEVICE static void copy_units(const Source& source, const Rows& rows) {
    constexpr int kRowLanes = kSlabRowBytes / kUnit;
    constexpr int kWarpCopies = kWarpThreads / kRowLanes;  // rows at a time
    const int byte = lane_index() % kRowLanes * kUnit;
    const int first_byte = rows.column * Landing::kElementBytes + byte;
    const int bytes_left = source.columns * Landing::kElementBytes - first_byte;
    const int own_row = lane_index() / kRowLanes;
    const u32 target = ptx::shared_address(rows.target) + byte % kPieceBytes;
    ST_NO_UNROLL
    for (int first = 0; first < kRun<Landing>; first += kRowsAtOnce * kWarpCopies) {
      constexpr int kRounds = mask::least(kRowsAtOnce, kRun<Landing> / kWarpCopies);
      Row sources[kRounds];
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) sources[i] = rows[first + i * kWarpCopies + own_row];
      ST_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const int row = i * kWarpCopies;
        const bool exists = sources[i].exists();
        const u8* from = sources[i].at(first_byte);
        const u32 to = target + first * kSlabRowBytes +
                       piece_offset(row % kRowsAtOnce + own_row, byte / kPieceBytes) +
                       row / kRowsAtOnce * kRowsAtOnce * kSlabRowBytes;
        ST_UNROLL
        for (int slab = 0; slab < Landing::kSlabs; ++slab) {
          const bool present = exists && slab * kSlabRowBytes < bytes_left;
          if constexpr (kUnit == kPieceBytes) {
            ptx::copy_async(to + Landing::offset(slab), from + slab * kSlabRowBytes, present);
          } else if constexpr (kUnit == sizeof(u64)) {
            ptx::copy_two_words_async(to + Landing::offset(slab), from + slab * kSlabRowBytes,
                                      present);
          } else {
            ptx::copy_word_async(to + Landing::offset(slab), from + slab * kSlabRowBytes, present);
          }
        }
      }
    }
  }

  /// As copy_units in pieces, for rows that follow the first of their box at equal distances. It
  /// takes half the instructions, and a quarter of the shuffles.
  template <class Landing>
  ST_DEVICE static void copy_boxes(const Source& source, const Rows& boxes, int count,
                                   bool passes_through) {
    constexpr int kRowLanes = kSlabRowBytes / kPieceBytes;
    constexpr int kWarpCopies = kWarpThreads / kRowLanes;
    const int own_row = lane_index() / kRowLanes;
    const int piece = lane_index() % kRowLanes;
    const int first_byte = boxes.column * Landing::kElementBytes + piece * kPieceBytes;
    const int bytes_left = source.columns * Landing::kElementBytes - first_byte;
    const i64 stride = source.view.strides[1] * Landing::kElementBytes;
    const u32 target = ptx::shared_address(boxes.target);
    const ptx::HintedCopier copiers[] = {
        {target + piece_offset(own_row, piece), passes_through},
        {target + piece_offset(kWarpCopies + own_row, piece), passes_through}};
    ST_UNROLL
    for (int first = 0; first < Landing::kRows; first += kBoxRows) {
      const Row box = boxes[first / kBoxRows];
      const int rows_left = box.exists() ? count - own_row : 0;
      const u8* from = box.at(first_byte + own_row * stride);
      ST_UNROLL
      for (int row = first; row < first + kBoxRows;
           row += kWarpCopies, from += kWarpCopies * stride) {
        const int to = row / kRowsAtOnce * kRowsAtOnce * kSlabRowBytes;
        ST_UNROLL
        for (int slab = 0; slab < Landing::kSlabs; ++slab) {
          copiers[row / kWarpCopies % 2].copy(to + Landing::offset(slab),
                                              from + slab * kSlabRowBytes,
                                              row < rows_left && slab * kSlabRowBytes < bytes_left);
        }
      }
    }
  }

  /// A lane makes one word of each row.
  template <class Landing>
  ST_DEVICE static void copy_elements(const Source& source, const Rows& rows) {
    constexpr int kWordColumns = sizeof(u32) / Landing::kElementBytes;
    constexpr int kRows = 16 / kWordColumns;  // whose loads are in flight together
    const i64 stride = source.view.strides[3] * Landing::kElementBytes;
    const auto element = [](const u8* bytes) -> u32 {
      if constexpr (kWordColumns == 2) return *reinterpret_cast<const u16*>(bytes);
      return *bytes;
    };
    ST_NO_UNROLL
    for (int run = 0; run < Landing::kSlabs * kRun<Landing>; run += kRows) {
      const int slab = run / kRun<Landing>;
      const int first = run % kRun<Landing>;
      const int column = rows.column + slab * Landing::kColumns + lane_index() * kWordColumns;
      u32 words[kRows] = {};
      ST_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Row from = rows[first + row];
        ST_UNROLL
        for (int i = 0; i < kWordColumns; ++i) {
          const bool present = from.exists() && column + i < source.columns;
          words[row] |= (present ? element(from.at((column + i) * stride)) : 0)
                        << (i * 8 * Landing::kElementBytes);
        }
      }
      u8* target = rows.target + Landing::offset(slab) + lane_index() % 4 * sizeof(u32);
      ST_UNROLL
      for (int row = 0; row < kRows; ++row) {
        *reinterpret_cast<u32*>(target + piece_offset(first + row, lane_index() / 4)) = words[row];
      }
    }
  }
};

}  // namespace sparsetile::attn
