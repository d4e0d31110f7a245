#pragma once

// The device's twin of mask::sequences.

#include "device/view.cuh"
#include "mask/kernels/batch.h"
#include "mask/kernels/captures.h"

namespace sparsetile::mask {

struct DeviceSequence {
  i32 q_begin;
  i32 queries;
  i32 kv_begin;
  i32 keys;
  i32 q_offset;
};

ST_DEVICE i32 read_clamped(const device::View<1>& array, i32 b, i32 low, i32 high) {
  return static_cast<i32>(device::clamp<i64>(device::load_integer(array, b), low, high));
}

/// `q_begin` is the running maximum of the clamped `q_starts` up to `b`, or 0 in the dense form.
ST_DEVICE DeviceSequence sequence_at(const DeviceBatch& batch, i32 b, i32 q_begin) {
  DeviceSequence one{q_begin, batch.queries, 0, batch.keys, batch.q_offset};
  if (batch.q_starts.data != nullptr) {
    one.queries = read_clamped(batch.q_starts, b + 1, q_begin, batch.queries) - q_begin;
  }
  if (batch.kv_starts.data != nullptr) {
    one.kv_begin = read_clamped(batch.kv_starts, b, 0, batch.keys);
    one.keys = read_clamped(batch.kv_starts, b + 1, one.kv_begin, batch.keys) - one.kv_begin;
  } else if (batch.kv_lengths.data != nullptr) {
    one.keys = read_clamped(batch.kv_lengths, b, 0, batch.keys);
  }
  if (batch.q_offsets.data != nullptr) {
    one.q_offset = read_clamped(batch.q_offsets, b, -kMaxLength, kMaxLength);
  } else if (batch.aligns_ends) {
    one.q_offset = one.keys - one.queries;
  }
  return one;
}

}  // namespace sparsetile::mask
