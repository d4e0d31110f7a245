#pragma once

// A row's place in the call, and its window.

#include "device/view.cuh"
#include "indexer/kernels/params.h"

namespace sparsetile::indexer {

inline constexpr u32 kMinusInfinityBits = 0xFF800000;

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return a < b ? b : a;
}

struct Place {
  i32 batch;
  i32 query;
};

/// `row` counts from the launch's first.
ST_DEVICE Place place_of(const Rows& rows, i32 row) {
  const auto in_call = static_cast<u32>(rows.first + row);
  return {static_cast<i32>(rows.queries.divide(in_call)),
          static_cast<i32>(rows.queries.remainder(in_call))};
}

ST_DEVICE i64 offset_of(const Scores& scores, const Place& place) {
  return scores.origin + device::offset_of(scores.view, place.batch, place.query);
}

/// `0 <= start <= end <= N`.
struct Window {
  i32 start = 0;
  i32 end = 0;

  ST_DEVICE i32 length() const { return end - start; }
  ST_DEVICE bool holds(i32 column) const {
    return static_cast<u32>(column - start) < static_cast<u32>(length());
  }
};

/// As `starts` and `ends` give it, whether or not the row is padding.
ST_DEVICE Window given_window(const Rows& rows, const Place& place) {
  const auto bound = [&](const device::View<2>& view, i64 otherwise) {
    return view.data == nullptr ? otherwise : device::load_integer(view, place.batch, place.query);
  };
  const i64 start = bound(rows.starts, 0);
  const i64 end = bound(rows.ends, rows.columns);
  const i64 first = device::clamp<i64>(start, 0, rows.columns);
  return {static_cast<i32>(first), static_cast<i32>(device::clamp<i64>(end, first, rows.columns))};
}

/// The window of a row that the whole block works on. That of a padding row is empty.
template <int kThreads>
ST_DEVICE Window block_window(const Rows& rows, const Place& place) {
  const Window window = given_window(rows, place);
  if (rows.q_starts.data == nullptr) return window;
  bool start_below = false;
  bool start_above = false;
  ST_NO_UNROLL
  for (i32 i = ptx::thread_index(); i < rows.q_starts_count; i += kThreads) {
    const bool below = device::load_integer(rows.q_starts, i) <= place.query;
    start_below |= below;
    start_above |= !below;
  }
  start_below = ptx::sync_threads_any(1, kThreads, start_below);
  start_above = ptx::sync_threads_any(1, kThreads, start_above);
  return start_below && start_above ? window : Window{};
}

}  // namespace sparsetile::indexer
