#pragma once

// Joins the splits of a tile's keys, in a fixed order. A warp takes kJoinColumns columns of a row.

#include "attention/kernels/results.cuh"
#include "core/arithmetic.h"
#include "device/ptx/grid.cuh"
#include "device/warp.cuh"

namespace sparsetile::attn {

class RowJoin {
 public:
  ST_DEVICE RowJoin(const JoinParams& params, const Job& job, const QueryTile& tile, int row,
                    int column)
      : params_(params),
        job_(job),
        tile_(tile),
        row_(row),
        column_(column + 4 * device::lane_index()) {}

  ST_DEVICE void run() {
    const Results& results = params_.results;
    const float sink = sink_of(results, tile_.head + tile_.packing.head(row_));
    ptx::wait_for_previous_kernel();
    ST_NO_UNROLL
    for (int first = 0; first < job_.splits; first += kAtOnce) add(first);
    softmax_.sum = device::sum_over_lanes<1, kAtOnce>(softmax_.sum);
    if (column_ == 0) *at<float>(results.lse) = softmax_.lse(sink);
    store(softmax_.normaliser(sink));
  }

 private:
  static constexpr int kAtOnce = 16;

  struct alignas(16) Floats4 {
    float value[4];
  };

  template <class T, int kRank>
  ST_DEVICE T* at(const device::View<kRank>& view) const {
    return device::address_of<T>(view, tile_.batch, tile_.row, tile_.head) +
           row_offset(view, tile_.packing, row_);
  }

  /// Adds kAtOnce splits, all in flight at once. A lane weighs one of them.
  ST_DEVICE void add(int first) {
    const Partials& partials = params_.partials;
    const int count = job_.splits - first;
    const int own = device::lane_index() % kAtOnce;
    const int row = job_.partial_row + first * tile_.rows() + row_;
    PartialSoftmax part{device::SoftmaxRow::kNoReference, 0};
    if (own < count) part = partials.softmax[row + own * tile_.rows()];
    const float* source = partials.sums + i64{row} * partials.columns + column_;
    const int loads = column_ < partials.columns ? count : 0;
    Floats4 sums[kAtOnce] = {};
    ST_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < loads) {
        sums[i] = *reinterpret_cast<const Floats4*>(source + i * tile_.rows() * partials.columns);
      }
    }

    const float reference =
        ptx::max(softmax_.reference, device::max_over_lanes<1, kAtOnce>(part.reference));
    const float factor = ptx::exp2(softmax_.reference - reference);
    const float own_weight = ptx::exp2(part.reference - reference);
    softmax_.reference = reference;
    softmax_.sum = ptx::fma(own_weight, part.sum, softmax_.sum * factor);
    ST_UNROLL
    for (float& total : totals_) total *= factor;
    ST_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = ptx::shuffle(own_weight, i);
      ST_UNROLL
      for (int j = 0; j < 4; ++j) totals_[j] = ptx::fma(weight, sums[i].value[j], totals_[j]);
    }
  }

  ST_DEVICE void store(float normaliser) const {
    const Results& results = params_.results;
    const auto pair = [&](int j) -> u64 {
      const float low = totals_[j] * normaliser;
      const float high = totals_[j + 1] * normaliser;
      return results.out.type == device::Scalar::kFloat16
                 ? ptx::pack<device::Half::kFloat16>(low, high)
                 : ptx::pack<device::Half::kBFloat16>(low, high);
    };
    const u64 numbers = pair(0) | pair(2) << 32;
    u16* out = at<u16>(results.out);
    if (results.aligned && column_ < results.columns) {
      *reinterpret_cast<u64*>(out + column_) = numbers;
      return;
    }
    ST_NO_UNROLL
    for (int j = 0; j < 4 && column_ + j < results.columns; ++j) {
      out[(column_ + j) * results.out.strides[3]] = static_cast<u16>(numbers >> 16 * j);
    }
  }

  const JoinParams& params_;
  const Job& job_;
  const QueryTile& tile_;
  int row_;
  int column_;
  device::SoftmaxRow softmax_;  // `sum` is over this lane's splits
  float totals_[4] = {};
};

struct Listing {
  Job job;
  QueryTile tile;
};

/// Shares out the rows of the tiles that `find(number)` gives, for this block among `blocks`.
template <class Find>
ST_DEVICE void join_tiles(const JoinParams& params, u32 tiles, u32 most_rows, u32 block, u32 blocks,
                          Find find) {
  const u32 runs = ceil_div(params.results.columns, kJoinColumns);
  ST_NO_UNROLL
  for (u32 unit = device::warp_index() * blocks + block; unit < tiles * runs * most_rows;
       unit += kJoinWarps * blocks) {
    const int row = static_cast<int>(unit / tiles / runs);
    const int column = static_cast<int>(unit / tiles % runs) * kJoinColumns;
    const Listing found = find(unit % tiles);
    const int rows = found.job.splits > 1 ? found.tile.rows() : 0;
    if (row < rows) RowJoin(params, found.job, found.tile, row, column).run();
  }
}

/// Each section has as many blocks. The schedule was complete before the attention kernel let this
/// one begin.
ST_DEVICE void join_sections(const JoinParams& params) {
  const Work& work = params.work;
  const u32 sections = work.section_count;
  const u32 section = ptx::block_index() % sections;
  const Work::Section counts = work.sections[section];
  const Job* joins = params.partials.joins + section * (params.partials.splits / 2);
  join_tiles(params, counts.joins, counts.join_rows, ptx::block_index() / sections,
             ptx::block_count() / sections, [&](u32 number) {
               const Job job = joins[number];
               return Listing{job, work.load_tile(job.tile)};
             });
}

/// The attention kernel lists the tiles itself, so they can be read only once it has ended. Each
/// has a job at its own number, and one trip to memory brings both.
ST_DEVICE void join_round(const JoinParams& params) {
  const Work& work = params.work;
  join_tiles(params, static_cast<u32>(work.plane_tiles), params.one_round.tile_rows,
             ptx::block_index(), ptx::block_count(), [&](u32 number) {
               ptx::wait_for_previous_kernel();
               return Listing{work.jobs[number], work.load_tile(number)};
             });
}

ST_DEVICE void join_splits(const JoinParams& params) {
  if (params.one_round.jobs == 0) {
    join_sections(params);
  } else {
    join_round(params);
  }
  // This kernel must not end before that one.
  if (ptx::block_index() == 0) ptx::wait_for_previous_kernel();
}

}  // namespace sparsetile::attn
