#pragma once

// Decides for each tile of neighbouring queries whether they share one gather, and if so writes
// the union of their picks and each query's mask over it. One block a tile.

#include "device/ptx/grid.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

class UnionBuilder {
 public:
  ST_DEVICE explicit UnionBuilder(const UnionParams& params) : params_(params) {}

  ST_DEVICE void run() const {
    const i32 size = build();
    if (ptx::thread_index() == 0) params_.unions.sizes[index()] = size;
  }

 private:
  static constexpr int kWarps = kUnionThreads / device::kWarpThreads;
  static constexpr int kInFlight = 4;

  ST_DEVICE int index() const { return params_.tiling.items - 1 - ptx::block_index(); }
  ST_DEVICE UnionStorage storage() const {
    return {params_.picks.range, params_.tiling.tile_queries, params_.unions.capacity};
  }
  ST_DEVICE int words() const { return static_cast<int>(storage().bitmap_words()); }
  ST_DEVICE int query_words() const { return params_.unions.capacity >> 5; }
  ST_DEVICE static UnionWord* bitmap() {
    return reinterpret_cast<UnionWord*>(ptx::shared_memory());
  }
  ST_DEVICE u32* masks() const { return reinterpret_cast<u32*>(bitmap() + words()); }

  ST_DEVICE i32 build() const {
    const int thread = ptx::thread_index();
    ST_NO_UNROLL
    for (int word = thread; word < words(); word += kUnionThreads) bitmap()[word].bits = 0;
    const int mask_words = params_.tiling.tile_queries * query_words();
    ST_NO_UNROLL
    for (int word = thread; word < mask_words; word += kUnionThreads) masks()[word] = 0;
    ptx::sync_block();

    u32 own_picks = 0;
    const bool one_sequence = for_picks([&](int /*query*/, const i32(&rows)[kInFlight]) {
      ST_UNROLL
      for (const i32 row : rows) {
        if (row >= 0) ptx::atomic_or(&bitmap()[row >> 5].bits, 1U << (row & 31));
        own_picks += row >= 0 ? 1 : 0;
      }
    });
    // A row that is poison to one sequence must not reach another, even with a weight of 0.
    if (ptx::sync_threads_any(1, kUnionThreads, !one_sequence)) return kNotShared;
    const u32 picks = sum(own_picks).total;
    const int size = rank_words();
    if (size > largest_paying_union(picks, device::kIsHopper)) return kNotShared;

    for_picks([&](int query, const i32(&rows)[kInFlight]) {
      mark(masks() + query * query_words(), rows);
    });
    const int padded = tiles_of(size) * kTileKeys;
    with_union_rows(params_.unions, index(), [&](auto* rows) { write_rows(rows, size, padded); });
    ptx::sync_block();
    // A mask cannot count a row twice, so a list with repeats stays alone.
    return sum(write_masks(padded / 32)).total == picks ? size : kNotShared;
  }

  ST_DEVICE device::BlockSum sum(u32 value) const {
    using Scratch = u32[kWarps];
    return device::block_sum(
        value, *reinterpret_cast<Scratch*>(ptx::shared_memory() + storage().scratch()));
  }

  /// Each warp takes whole queries or, where those are fewer than the warps, a share of one. Tells
  /// whether this warp's queries are of the first one's sequence.
  template <class Visit>
  ST_DEVICE bool for_picks(Visit visit) const {
    constexpr int kRound = kInFlight * device::kWarpThreads;
    const Item first = decode_item(params_.tiling, index());
    const int sequence =
        place_of<device::kWarpThreads>(params_.sequences, params_.tiling, first).sequence;
    const int queries = queries_in(params_.tiling, first);
    const int shares = queries < kWarps ? kWarps / queries : 1;
    ST_NO_UNROLL
    for (int task = device::warp_index(); task < queries * shares; task += kWarps) {
      const int query = task / shares;
      Item item = first;
      item.query += query;
      const Place place = place_of<device::kWarpThreads>(params_.sequences, params_.tiling, item);
      if (place.sequence != sequence) return false;
      const PickList list(params_.picks, item,
                          visible_rows(params_.picks, params_.sequences, place));
      const int begin = task % shares * kRound + device::lane_index();
      list.prefetch(0);
      ST_NO_UNROLL
      for (int entry = begin; entry < list.end(); entry += shares * kRound) {
        i32 rows[kInFlight];
        list.read<device::kWarpThreads>(rows, entry);
        visit(query, rows);
      }
    }
    return true;
  }

  ST_DEVICE static u32 rank_of(const UnionWord& word, int bit) {
    return word.before + ptx::count_bits(word.bits & ((1U << bit) - 1));
  }

  ST_DEVICE static void mark(u32* mask, const i32 (&rows)[kInFlight]) {
    u32 ranks[kInFlight];
    ST_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      ranks[i] = rank_of(bitmap()[rows[i] < 0 ? 0 : rows[i] >> 5], rows[i] & 31);
    ST_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (rows[i] >= 0) ptx::atomic_or(&mask[ranks[i] / 32], 1U << ranks[i] % 32);
    }
  }

  /// Fills in each word's `before`, and gives the size of the union.
  ST_DEVICE int rank_words() const {
    // An odd run keeps the threads on different banks.
    const int run = (words() + kUnionThreads - 1) / kUnionThreads | 1;
    const int first = ptx::thread_index() * run;
    const int end = device::clamp(first + run, 0, words());
    u32 count = 0;
    ST_NO_UNROLL
    for (int word = first; word < end; ++word) count += ptx::count_bits(bitmap()[word].bits);
    auto [before, total] = sum(count);
    ST_NO_UNROLL
    for (int word = first; word < end; ++word) {
      bitmap()[word].before = before;
      before += ptx::count_bits(bitmap()[word].bits);
    }
    ptx::sync_block();
    return static_cast<int>(total);
  }

  template <class Row>
  ST_DEVICE void write_rows(Row* rows, int size, int padded) const {
    // A warp a word writes whole sectors, which pays once a quarter of the bits are set.
    if (size >= words() * 8) {
      const int bit = device::lane_index();
      for (int word = device::warp_index(); word < words(); word += kWarps) {
        const UnionWord bits = bitmap()[word];
        if (bits.bits >> bit & 1) rows[rank_of(bits, bit)] = static_cast<Row>(word * 32 + bit);
      }
    } else {
      ST_NO_UNROLL
      for (int word = ptx::thread_index(); word < words(); word += kUnionThreads) {
        auto [bits, rank] = bitmap()[word];
        for (; bits != 0; bits &= bits - 1)
          rows[rank++] = static_cast<Row>(word * 32 + ptx::lowest_bit(bits));
      }
    }
    if (size + ptx::thread_index() < padded) rows[size + ptx::thread_index()] = -1;
  }

  /// Gives the number of bits that this thread wrote.
  ST_DEVICE u32 write_masks(int used_words) const {
    u32* target = params_.unions.masks + index() * storage().mask_words();
    u32 count = 0;
    ST_NO_UNROLL
    for (int query = 0; query < params_.tiling.tile_queries; ++query) {
      ST_NO_UNROLL
      for (int word = ptx::thread_index(); word < used_words; word += kUnionThreads) {
        const u32 bits = masks()[query * query_words() + word];
        target[query * query_words() + word] = bits;
        count += ptx::count_bits(bits);
      }
    }
    return count;
  }

  const UnionParams& params_;
};

ST_DEVICE void build_unions(const UnionParams& params) {
  ptx::admit_next_kernel();
  UnionBuilder(params).run();
}

}  // namespace sparsetile::mla
