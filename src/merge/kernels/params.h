#pragma once

#include "layout/kernels/rows.h"

namespace sparsetile::merge {

// All parts travel in the kernel's parameter, so one launch sums them and rounds once. Launching
// with a large parameter is slower, so the usual few parts have a variant of their own.
inline constexpr int kFewParts = 8;
inline constexpr int kMaxGpuParts = 192;

struct StateView {
  layout::RowView out;
  layout::RowView lse;
};

template <int kCapacity>
struct Params {
  layout::RowSpace space;
  StateView merged;
  int part_count;
  StateView parts[kCapacity];
};

static_assert(sizeof(Params<kMaxGpuParts>) <= 32764, "CUDA's limit on a kernel's parameters");

}  // namespace sparsetile::merge
