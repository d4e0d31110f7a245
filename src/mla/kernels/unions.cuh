#pragma once

// Decides for each tile of neighbouring queries whether they share one gather, and if so writes
// the union of their picks and each query's mask over it. One block a tile.

#include "device/warp.cuh"
#include "mla/kernels/picks.cuh"

namespace sparsetile::mla {

template <class Index>
class UnionBuilder {
 public:
  ST_DEVICE explicit UnionBuilder(const UnionParams& params)
      : params_(params),
        storage_{params.picks.keys, params.tiling.tile_queries, params.unions.capacity},
        index_(params.tiling.items - 1 - ptx::block_index()),
        item_(decode_item(params.tiling, index_)),
        bitmap_(reinterpret_cast<UnionWord*>(ptx::shared_memory())),
        masks_(reinterpret_cast<u32*>(ptx::shared_memory() + storage_.masks())),
        words_(static_cast<int>(storage_.bitmap_words())),
        query_words_(params.unions.capacity / 32) {}

  ST_DEVICE void run() const {
    const i32 size = build();
    if (ptx::thread_index() == 0) params_.unions.sizes[index_] = size;
  }

 private:
  ST_DEVICE i32 build() const {
    const int thread = ptx::thread_index();
    for (int word = thread; word < words_; word += kUnionThreads) bitmap_[word].bits = 0;
    const int mask_words = static_cast<int>(storage_.mask_words());
    for (int word = thread; word < mask_words; word += kUnionThreads) masks_[word] = 0;
    ptx::sync_block();

    u32 own_picks = 0;
    for_each_pick([&](int /*query*/, u32 row) {
      ptx::atomic_or(&bitmap_[row / 32].bits, 1U << row % 32);
      ++own_picks;
    });
    const u32 picks = sum(own_picks).total;
    const int size = rank_words();
    if (size > largest_paying_union(picks)) return kNotShared;

    for_each_pick([&](int query, u32 row) {
      const UnionWord word = bitmap_[row / 32];
      const u32 rank = word.before + ptx::count_bits(word.bits & ((1U << row % 32) - 1));
      ptx::atomic_or(&masks_[query * query_words_ + rank / 32], 1U << rank % 32);
    });
    const int padded = (size + kTileKeys - 1) / kTileKeys * kTileKeys;
    write_rows(size, padded);
    ptx::sync_block();
    // A mask cannot count a row twice, so a list with repeats stays alone.
    return sum(write_masks(padded / 32)).total == picks ? size : kNotShared;
  }

  ST_DEVICE device::BlockSum sum(u32 value) const {
    using Scratch = u32[kUnionThreads / device::kWarpThreads];
    return device::block_sum(
        value, *reinterpret_cast<Scratch*>(ptx::shared_memory() + storage_.scratch()));
  }

  template <class Visit>
  ST_DEVICE void for_each_pick(Visit visit) const {
    constexpr int kInFlight = 8;
    const int queries = queries_in(params_.tiling, item_);
    for (int query = 0; query < queries; ++query) {
      const PickList<Index> list(params_.picks, item_.batch, item_.query + query, item_.group);
      for (int first = ptx::thread_index(); first < list.length();
           first += kInFlight * kUnionThreads) {
        i32 rows[kInFlight];
        list.read(rows, first, kUnionThreads);
        ST_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (rows[i] >= 0) visit(query, rows[i]);
        }
      }
    }
  }

  /// Fills in each word's `before`, and gives the size of the union.
  ST_DEVICE int rank_words() const {
    // An odd run keeps the threads on different banks.
    const int run = (words_ + kUnionThreads - 1) / kUnionThreads | 1;
    const int first = ptx::thread_index() * run;
    const int end = device::clamp(first + run, 0, words_);
    u32 count = 0;
    for (int word = first; word < end; ++word) count += ptx::count_bits(bitmap_[word].bits);
    auto [before, total] = sum(count);
    for (int word = first; word < end; ++word) {
      bitmap_[word].before = before;
      before += ptx::count_bits(bitmap_[word].bits);
    }
    ptx::sync_block();
    return static_cast<int>(total);
  }

  ST_DEVICE void write_rows(int size, int padded) const {
    i32* rows = params_.unions.rows + i64{index_} * params_.unions.capacity;
    for (int word = ptx::thread_index(); word < words_; word += kUnionThreads) {
      auto [bits, rank] = bitmap_[word];
      for (; bits != 0; bits &= bits - 1) rows[rank++] = word * 32 + ptx::lowest_bit(bits);
    }
    if (size + ptx::thread_index() < padded) rows[size + ptx::thread_index()] = -1;
  }

  /// Gives the number of bits that this thread wrote.
  ST_DEVICE u32 write_masks(int used_words) const {
    u32* masks = params_.unions.masks + i64{index_} * storage_.mask_words();
    u32 count = 0;
    for (int query = 0; query < params_.tiling.tile_queries; ++query) {
      for (int word = ptx::thread_index(); word < used_words; word += kUnionThreads) {
        const u32 bits = masks_[query * query_words_ + word];
        masks[query * query_words_ + word] = bits;
        count += ptx::count_bits(bits);
      }
    }
    return count;
  }

  const UnionParams& params_;
  UnionStorage storage_;
  int index_;
  Item item_;
  UnionWord* bitmap_;
  u32* masks_;
  int words_;
  int query_words_;
};

ST_DEVICE void build_unions(const UnionParams& params) {
  if (params.picks.indices.type == device::Scalar::kInt64) {
    UnionBuilder<i64>(params).run();
  } else {
    UnionBuilder<i32>(params).run();
  }
}

}  // namespace sparsetile::mla
