#pragma once

// The arrays of an attention state.

#include <vector>

#include "core/tensor.h"
#include "sparsetile/merge.h"
#include "support/accuracy.h"
#include "support/array.h"

namespace sparsetile::test {

struct State {
  Array out;
  Array lse;

  State(DType dtype, const Dims& shape, Layout out_layout = Layout::kContiguous,
        Layout lse_layout = Layout::kContiguous, Array::Role role = Array::Role::kResult)
      : out(dtype, shape, out_layout, role),
        lse(DType::kFloat32, leading(shape), lse_layout, role) {}

  AttentionState on(Device device) { return {out.on(device), lse.on(device)}; }

  void fetch() {
    out.fetch();
    lse.fetch();
  }
};

/// Rows of every kind, with NaN in the `out` of each empty one.
inline void fill(State& part, Random& random, float level, bool rows_shared) {
  part.out.fill_normal(random);
  for (std::int64_t row = 0; row < part.lse.size(); ++row) {
    float lse = level + 3 * random.normal();
    if (random.one_in(4) || row % 13 == 12) lse = -kInfinity;
    if (row % 7 == 6 && random.one_in(3)) lse = kInfinity;
    part.lse.set(row, lse);
    if (lse == -kInfinity && !rows_shared) {
      part.out.set_row(row, std::vector<float>(part.out.width(), kNaN));
    }
  }
}

}  // namespace sparsetile::test
