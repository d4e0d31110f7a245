#pragma once

// A small gather pipeline into which faults can be planted, and kernels that break single rules.

#include "../ptx/probes.cuh"
#include "faults.h"

namespace sparsetile::probe {

ST_DEVICE u32 full_barrier(int tile) { return shared_at(kRingBytes + tile % 2 * 8); }
ST_DEVICE u32 empty_barrier(int tile) { return shared_at(kRingBytes + 16 + tile % 2 * 8); }

/// Gathers the rows of `in` that the list at the end of `out` names.
ST_DEVICE void produce(const Params& params, Fault fault) {
  const int tiles = params.arg[1];
  const u32* indices = params.out + kRingOutputWords;
  const int chunk = ptx::thread_index() % 8;
  for (int tile = 0; tile < tiles; ++tile) {
    ptx::mbarrier_wait(empty_barrier(tile), (tile / 2 + 1) % 2);
    for (int row = ptx::thread_index() % 128 / 8; row < 64; row += 16) {
      const u32 index = indices[tile * 64 + row + (fault == Fault::kReadPastList ? 1 : 0)];
      const int place = chunk ^ row % (fault == Fault::kWrongSwizzle ? 4 : 8);
      ptx::copy_async(shared_at((1 + tile % 2) * kSlabBytes + row * 128 + place * 16),
                      params.in + index * 32 + chunk * 4, true);
    }
    ptx::arrive_after_copies(full_barrier(tile));
  }
}

/// Sums the products of slab 0 with every tile.
ST_DEVICE void consume(const Params& params, Fault fault) {
  float sums[32] = {};
  for (int tile = 0; tile < params.arg[1]; ++tile) {
    if (fault != Fault::kDroppedWait || tile != 2) {
      ptx::mbarrier_wait(full_barrier(tile), fault == Fault::kWrongPhase ? 0 : tile / 2 % 2);
    }
    ptx::wgmma_fence();
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma<Half::kBFloat16, ptx::Major::kK, ptx::Major::kK>(
          sums, descriptor(0, kKMajor, step), descriptor(1 + tile % 2, kKMajor, step), true);
    }
    ptx::wgmma_commit();
    if (fault == Fault::kEarlyRelease) ptx::mbarrier_arrive(empty_barrier(tile));
    if (fault != Fault::kDroppedWgmmaWait || tile != 1) ptx::wgmma_wait<0>();
    if (fault != Fault::kEarlyRelease) ptx::mbarrier_arrive(empty_barrier(tile));
  }
  write_accumulators(params.out, sums);
}

/// A consumer and a producer warpgroup, and two stages. arg[0] is the Fault, arg[1] counts tiles.
ST_DEVICE void ring(const Params& params) {
  if (ptx::thread_index() < 4) ptx::mbarrier_init(full_barrier(0) + ptx::thread_index() * 8, 128);
  copy_words(shared_words(), params.in, kSlabBytes / 4, 256);
  (ptx::thread_index() < 128 ? consume : produce)(params, static_cast<Fault>(params.arg[0]));
}

/// 384 threads, 1,024 bytes of shared memory and four words in. arg[0] is the Misuse.
ST_DEVICE void misuse(const Params& params) {
  const int thread = ptx::thread_index();
  float sums[4];
  switch (static_cast<Misuse>(params.arg[0])) {
    case Misuse::kUnwrittenShared:
      params.out[0] = shared_words()[255];
      return;
    case Misuse::kReadPastShared:
      params.out[0] = shared_words()[256];
      return;
    case Misuse::kMisalignedPointer:
      *reinterpret_cast<device::Words4*>(shared_words() + 1) = {};
      return;
    case Misuse::kCopyPastBuffer:
      return ptx::copy_async(shared_at(0), params.in + 4, true);
    case Misuse::kCopyPastShared:
      return ptx::copy_async(shared_at(1024), params.in, true);
    case Misuse::kMisalignedCopy:
      return ptx::copy_async(shared_at(8), params.in, true);
    case Misuse::kExitDuringCopy:
      return ptx::copy_async(shared_at(0), params.in, true);
    case Misuse::kUninitialisedMbarrier:
      return ptx::mbarrier_arrive(shared_at(0));
    case Misuse::kLonelyBarrier:
      if (thread < 64) ptx::sync_threads(3, 128);
      return;
    case Misuse::kDivergentWarp:
      return thread % 2 == 0 ? ptx::sync_warp() : ptx::sync_block();
    case Misuse::kTooManyRegisters:
      return thread < 128 ? ptx::shrink_registers<48>() : ptx::grow_registers<232>();
    case Misuse::kUnmodelledDescriptor:
      ptx::wgmma<Half::kBFloat16, ptx::Major::kK, ptx::Major::kK>(sums, 64, 64, false);
      ptx::wgmma_commit();
      return ptx::wgmma_wait<0>();
  }
}

}  // namespace sparsetile::probe
