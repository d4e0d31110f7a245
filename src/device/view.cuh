#pragma once

#include "device/ptx/math.cuh"
#include "device/view.h"

namespace sparsetile::device {

/// The offset of an element, or of the first one under leading indices.
template <int kRank, class... Indices>
ST_DEVICE i64 offset_of(const View<kRank>& view, Indices... indices) {
  static_assert(sizeof...(Indices) <= kRank);
  i64 offset = 0;
  int axis = 0;
  ((offset += indices * view.strides[axis++]), ...);
  return offset;
}

template <class T, int kRank, class... Indices>
ST_DEVICE T* address_of(const View<kRank>& view, Indices... indices) {
  return static_cast<T*>(view.data) + offset_of(view, indices...);
}

template <int kRank, class... Indices>
ST_DEVICE i64 load_integer(const View<kRank>& view, Indices... indices) {
  if (view.type == Scalar::kInt64) return *address_of<const i64>(view, indices...);
  return *address_of<const i32>(view, indices...);
}

template <int kRank, class... Indices>
ST_DEVICE float load_float(const View<kRank>& view, Indices... indices) {
  if (view.type == Scalar::kFloat32) return *address_of<const float>(view, indices...);
  const u16 bits = *address_of<const u16>(view, indices...);
  return view.type == Scalar::kFloat16 ? ptx::widen<Half::kFloat16>(bits)
                                       : ptx::widen<Half::kBFloat16>(bits);
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return value < low ? low : (value > high ? high : value);
}

}  // namespace sparsetile::device
