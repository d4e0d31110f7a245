#pragma once

#include "device/card.cuh"
#include "device/types.h"
#include "model/instructions.h"

#define ST_DEVICE inline
#define ST_UNROLL
#define ST_NO_UNROLL
#define ST_KERNEL(name, Params, threads, resident_blocks)                                        \
  static void kernel_body(const Params& params);                                                 \
  extern "C" void name(const void* params) { kernel_body(*static_cast<const Params*>(params)); } \
  static void kernel_body(const Params& params)

namespace sparsetile::ptx {

using model::arrive_at;
using model::ballot;
using model::block_count;
using model::block_index;
using model::shared_address;
using model::shared_memory;
using model::sync_block;
using model::sync_warp;
using model::thread_index;

ST_DEVICE void sync_threads(int id, int threads) { model::sync_threads(id, threads, false); }

ST_DEVICE bool sync_threads_any(int id, int threads, bool vote) {
  return model::sync_threads(id, threads, vote);
}

template <class T>
ST_DEVICE T shuffle(T value, int source_lane) {
  return __builtin_bit_cast(T, model::shuffle(__builtin_bit_cast(u32, value), source_lane));
}

template <class T>
ST_DEVICE T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread_index() ^ lane_mask);
}

template <int kRegisters, bool kAvailable = device::kIsHopper>
ST_DEVICE void shrink_registers() {
  static_assert(kAvailable);
  model::shrink_registers(kRegisters);
}

template <int kRegisters, bool kAvailable = device::kIsHopper>
ST_DEVICE void grow_registers() {
  static_assert(kAvailable);
  model::grow_registers(kRegisters);
}

ST_DEVICE u32 atomic_add(u32* address, u32 value) {
  const u32 old = *address;
  *address = old + value;
  model::yield();
  return old;
}

ST_DEVICE u32 atomic_or(u32* address, u32 value) {
  const u32 old = *address;
  *address = old | value;
  model::yield();
  return old;
}

}  // namespace sparsetile::ptx
