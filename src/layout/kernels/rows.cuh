#pragma once

#include "device/ptx/thread.cuh"
#include "layout/kernels/rows.h"

namespace sparsetile::layout {

/// A row, and this thread's share of it: the columns or chunks `lane`, `lane + lanes`, ...
template <int kAxes>
struct Row {
  i64 at[kAxes];
  int lane;
  int lanes;
  bool exists;
};

template <class T, int kAxes>
ST_DEVICE T* row_start(const RowView& view, const Row<kAxes>& row) {
  i64 offset = 0;
  ST_UNROLL
  for (int axis = 0; axis < kAxes; ++axis) offset += row.at[axis] * view.strides[axis];
  return static_cast<T*>(view.data) + offset;
}

template <int kAxes, class Visit>
ST_DEVICE void visit_rows(const RowSpace& space, Visit visit) {
  const i64 block_rows = kRowThreads >> space.lanes_log2;
  const i64 grid_rows = block_rows * ptx::block_count();
  ST_NO_UNROLL
  for (i64 first = block_rows * ptx::block_index(); first < space.rows; first += grid_rows) {
    i64 number = first + (ptx::thread_index() >> space.lanes_log2);
    Row<kAxes> row{};
    row.lanes = 1 << space.lanes_log2;
    row.lane = ptx::thread_index() & (row.lanes - 1);
    row.exists = number < space.rows;
    ST_UNROLL
    for (int axis = 0; axis + 1 < kAxes; ++axis) {
      row.at[axis] = number % space.extents[axis];
      number /= space.extents[axis];
    }
    row.at[kAxes - 1] = number;
    visit(row);
  }
}

/// Shares the rows among the grid. A whole block calls `visit(row)` together, so at the end some
/// of its threads get a row that does not exist.
template <class Visit>
ST_DEVICE void for_each_row(const RowSpace& space, Visit visit) {
  // Addressing by all axes would cost the usual layouts more time than their memory traffic does.
  if (space.axes <= 1) {
    visit_rows<1>(space, visit);
  } else if (space.axes <= 3) {
    visit_rows<3>(space, visit);
  } else {
    visit_rows<kMaxRowAxes>(space, visit);
  }
}

}  // namespace sparsetile::layout
