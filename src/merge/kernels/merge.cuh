#pragma once

// merge_states. A row belongs to some lanes of one warp. Each lane folds the parts into a running
// softmax over its own columns, so no load waits for another's value, and an element of `out` is
// read and written by one thread. The row's first lane writes `lse` once all have read it. That
// makes a merge in place safe.

#include "device/ptx/math.cuh"
#include "layout/kernels/rows.cuh"
#include "merge/kernels/params.h"

namespace sparsetile::merge {

using device::Half;

ST_DEVICE float infinity() { return ptx::bits_to_float(0x7F800000U); }

/// The denominator of the parts so far, as `total * exp(largest)`.
struct Denominator {
  float largest = -infinity();
  float total = 0;

  struct Weights {
    float earlier;
    float added;
  };

  ST_DEVICE Weights add(float lse) {
    constexpr float kLog2E = 1.4426950408889634F;
    const float next = ptx::max(largest, lse);
    const float reference = next == -infinity() ? 0.0F : next;
    const Weights weights{ptx::exp2((largest - reference) * kLog2E),
                          ptx::exp2((lse - reference) * kLog2E)};
    total = ptx::fma(total, weights.earlier, weights.added);
    largest = next;
    return weights;
  }

  ST_DEVICE bool gives_zeros() const { return total == 0 || largest == infinity(); }

  ST_DEVICE float lse() const {
    constexpr float kLn2 = 0.6931471805599453F;
    return gives_zeros() ? largest : ptx::fma(ptx::log2(total), kLn2, largest);
  }
};

/// One element in the low half of a word, or a chunk.
template <int kCount>
ST_DEVICE device::Words4 load_columns(const u16* address) {
  if constexpr (kCount == 1) {
    return {{*address, 0, 0, 0}};
  } else {
    return *reinterpret_cast<const device::Words4*>(address);
  }
}

/// The weighted sums of `kCount` neighbouring columns.
template <Half kType, int kCount>
struct Sums {
  Denominator denominator;
  float values[kCount] = {};

  ST_DEVICE void add(float lse, const device::Words4& columns) {
    // An empty part's columns may hold anything. A branch would make their load wait for `lse`.
    const u32 kept = lse == -infinity() ? 0U : ~0U;
    const Denominator::Weights weights = denominator.add(lse);
    ST_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u32 pair = columns.word[i / 2] & kept;
      const float value = ptx::widen<kType>(static_cast<u16>(pair >> (i % 2 * 16)));
      values[i] = ptx::fma(value, weights.added, values[i] * weights.earlier);
    }
  }

  ST_DEVICE void store(u16* address) const {
    const float scale = ptx::reciprocal(denominator.total);
    const u32 kept = denominator.gives_zeros() ? 0U : ~0U;
    const auto pair = [&](float low, float high) {
      return ptx::pack<kType>(low * scale, high * scale) & kept;
    };
    if constexpr (kCount == 1) {
      *address = static_cast<u16>(pair(values[0], 0));
    } else {
      device::Words4 chunk;
      ST_UNROLL
      for (int i = 0; i < kCount; i += 2) chunk.word[i / 2] = pair(values[i], values[i + 1]);
      *reinterpret_cast<device::Words4*>(address) = chunk;
    }
  }
};

template <Half kType, int kCount, int kCapacity, int kAxes>
ST_DEVICE void merge_columns(const Params<kCapacity>& params, const layout::Row<kAxes>& row) {
  ST_NO_UNROLL
  for (i64 column = row.lane * kCount; column < params.space.width; column += row.lanes * kCount) {
    const auto address_in = [&](const layout::RowView& out) {
      return layout::row_start<u16>(out, row) + (kCount == 1 ? column * out.column_stride : column);
    };
    Sums<kType, kCount> sums;
    // Two parts at a time keep enough loads in flight to hide the memory's latency.
    ST_NO_UNROLL
    for (int part = 0; part < params.part_count; part += 2) {
      const bool has_second = part + 1 < params.part_count;
      const StateView& first = params.parts[part];
      const StateView& second = params.parts[has_second ? part + 1 : part];
      const float first_lse = *layout::row_start<float>(first.lse, row);
      const float second_lse = *layout::row_start<float>(second.lse, row);
      const device::Words4 first_columns = load_columns<kCount>(address_in(first.out));
      const device::Words4 second_columns = load_columns<kCount>(address_in(second.out));
      sums.add(first_lse, first_columns);
      sums.add(has_second ? second_lse : -infinity(), second_columns);
    }
    sums.store(address_in(params.merged.out));
  }
}

template <Half kType, int kCapacity>
struct RowMerger {
  const Params<kCapacity>& params;

  template <int kAxes>
  ST_DEVICE void operator()(const layout::Row<kAxes>& row) const {
    if (row.exists && params.space.chunked) {
      merge_columns<kType, layout::kChunkElements>(params, row);
    } else if (row.exists) {
      merge_columns<kType, 1>(params, row);
    }
    ptx::sync_warp();
    if (!row.exists || row.lane != 0) return;
    Denominator denominator;
    ST_NO_UNROLL
    for (int part = 0; part < params.part_count; ++part) {
      denominator.add(*layout::row_start<float>(params.parts[part].lse, row));
    }
    *layout::row_start<float>(params.merged.lse, row) = denominator.lse();
  }
};

template <Half kType, int kCapacity>
ST_DEVICE void merge_rows(const Params<kCapacity>& params) {
  layout::for_each_row(params.space, RowMerger<kType, kCapacity>{params});
}

}  // namespace sparsetile::merge
