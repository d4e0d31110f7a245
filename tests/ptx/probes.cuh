#pragma once

// Kernels that apply primitives to `in` and write what they see to `out`. The tests know the
// layouts; the kernels only move raw registers and raw shared memory.

#include "device/ptx/bulk.cuh"
#include "device/ptx/copy.cuh"
#include "device/ptx/copy_word.cuh"
#include "device/ptx/fp8.cuh"
#include "device/ptx/grid.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/matrix.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/pairs.cuh"
#include "device/ptx/reduce.cuh"
#include "device/ptx/signal.cuh"
#include "device/ptx/store.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/ptx/wgmma_fp8.cuh"
#include "device/warp_tile.cuh"
#include "params.h"

namespace sparsetile::probe {

using device::Half;

ST_DEVICE u32* shared_words() { return reinterpret_cast<u32*>(ptx::shared_memory()); }
ST_DEVICE u32 shared_at(int offset) { return ptx::shared_address(ptx::shared_memory() + offset); }
ST_DEVICE u32 bits_of(float value) { return ptx::float_to_bits(value); }

/// The whole block copies, and then waits.
ST_DEVICE void copy_words(u32* target, const u32* source, int words, int threads) {
  for (int i = ptx::thread_index(); i < words; i += threads) target[i] = source[i];
  ptx::fence_async_proxy();
  ptx::sync_block();
}

/// 64 threads a block, each with a word in and seven out.
ST_DEVICE void warps(const Params& params) {
  const int thread = ptx::block_index() * 64 + ptx::thread_index();
  const u32 value = params.in[thread];
  u32* out = params.out + thread * 7;
  out[0] = ptx::block_count();
  out[1] = ptx::shuffle(value, static_cast<int>(value % 32));
  out[2] = ptx::shuffle_xor(value, 5);
  out[3] = ptx::ballot(value % 2 == 1);
  shared_words()[ptx::thread_index()] = value;
  ptx::sync_warp();
  out[4] = shared_words()[ptx::thread_index() ^ 31];
  out[5] = shared_at(0) % 1024;
  out[6] = ptx::warp_sum(value);
}

/// Three warpgroups, of which the last brings a word for each of the others and leaves early. They
/// have three out.
ST_DEVICE void barriers(const Params& params) {
  const int thread = ptx::thread_index();
  const int group = thread / 128;
  if (group == 2) {
    for (int i = thread - 256; i < 256; i += 128) shared_words()[i] = params.in[i];
    ptx::arrive_at(3, 384);
    if constexpr (device::kIsHopper) ptx::shrink_registers<40>();
    return;
  }
  if constexpr (device::kIsHopper) ptx::grow_registers<232>();
  ptx::sync_threads(3, 384);
  const u32 value = shared_words()[255 - thread];
  u32* out = params.out + thread * 3;
  out[0] = value;
  shared_words()[256 + thread] = value;
  ptx::sync_threads(1 + group, 128);
  out[1] = shared_words()[256 + (thread ^ 127)];
  out[2] = ptx::sync_threads_any(1 + group, 128, thread == params.arg[0]) ? 1 : 0;
}

/// 64 threads a block, each with a word in. Out: a counter, a union, and a count for each ticket.
ST_DEVICE void atomics(const Params& params) {
  const int thread = ptx::thread_index();
  if (thread == 0) shared_words()[0] = 0;
  ptx::sync_block();
  ptx::atomic_or(shared_words(), params.in[ptx::block_index() * 64 + thread]);
  const u32 ticket = ptx::atomic_add(params.out, 1);
  ptx::atomic_add(params.out + 2 + ticket, 1);
  ptx::sync_block();
  if (thread == 0) ptx::atomic_or(params.out + 1, shared_words()[0]);
}

/// One warp a block, each thread with a word in. Out: a counter, the words, and their sum as the
/// block that ends last sees it.
ST_DEVICE void last_block(const Params& params) {
  const int threads = ptx::block_count() * 32;
  const int thread = ptx::block_index() * 32 + ptx::thread_index();
  params.out[1 + thread] = params.in[thread];
  if (ptx::count_and_acquire(params.out) + 1 != static_cast<u32>(threads)) return;
  u32 sum = 0;
  for (int i = 0; i < threads; ++i) sum += params.out[1 + i];
  params.out[1 + threads] = sum;
}

/// Two warps. The second waits for the first's signal, and then copies the words that it wrote.
/// Out: the signal's two words, a count, a lock, the threads that took it, whether the clock went
/// on, and the 32 words twice.
ST_DEVICE void signals(const Params& params) {
  u32* const out = params.out;
  u64* const signal = reinterpret_cast<u64*>(out);
  const int thread = ptx::thread_index();
  if (ptx::compare_and_swap(out + 3, 0, 7) == 0) ptx::atomic_add(out + 4, 1);
  if (thread >= 32) {
    while (ptx::load_acquire(signal) == 0) continue;
    out[6 + thread] = out[6 + 63 - thread];
    return;
  }
  out[6 + thread] = params.in[thread];
  if (ptx::count_release(out + 2) != 31) return;
  const u64 start = ptx::nanoseconds();
  for (int i = 0; i < 1 << 24 && out[5] == 0; ++i) out[5] = ptx::nanoseconds() - start > 5000;
  ptx::fence_system();
  ptx::store_signal(signal, ptx::load_signal(signal) + (u64{5} << 32 | 9));
}

/// One warp a block, each thread with a word in and out. It reverses the words, and takes each
/// through arg[0] steps of a generator, which leaves the next kernel time to begin.
ST_DEVICE void relay(const Params& params) {
  ptx::admit_next_kernel();
  ptx::wait_for_previous_kernel();
  const int thread = ptx::block_index() * 32 + ptx::thread_index();
  u32 word = params.in[ptx::block_count() * 32 - 1 - thread];
  for (int step = 0; step < params.arg[0]; ++step) word = scramble(word);
  params.out[thread] = word;
}

/// 256 threads a block, each with two words in and eight out.
ST_DEVICE void words(const Params& params) {
  const int thread = ptx::block_index() * 256 + ptx::thread_index();
  const u32 a = params.in[2 * thread];
  const u32 b = params.in[2 * thread + 1];
  const auto* base = reinterpret_cast<const u8*>(params.in);
  const u64 distance =
      reinterpret_cast<u64>(ptx::advance(base, a, b)) - reinterpret_cast<u64>(base);
  u32* out = params.out + thread * 8;
  out[0] = ptx::extend_bytes<0>(a);
  out[1] = ptx::extend_bytes<2>(a);
  out[2] = ptx::multiply_bfloat16_pairs(a, b);
  out[3] = static_cast<u32>(distance);
  out[4] = static_cast<u32>(distance >> 32);
  out[5] = bits_of(ptx::abs(ptx::bits_to_float(a)));
  out[6] = ptx::bfloat16_pairs_reach(a, b);
  auto* halves = reinterpret_cast<u16*>(out + 7);
  ptx::store_hinted(halves, static_cast<u16>(a), ptx::kEvictFirst, b % 2 == 0);
  ptx::store_hinted(halves + 1, static_cast<u16>(a), ptx::kEvictNormal, b % 2 == 1);
}

/// 32 threads, each with three floats in and twelve words out.
ST_DEVICE void arithmetic(const Params& params) {
  const u32* in = params.in + ptx::thread_index() * 3;
  u32* out = params.out + ptx::thread_index() * 12;
  const float a = ptx::bits_to_float(in[0]);
  const float b = ptx::bits_to_float(in[1]);
  out[0] = ptx::count_bits(in[0]);
  out[1] = ptx::lowest_bit(in[0] | 1U << 31);
  out[2] = bits_of(ptx::max(a, b));
  out[3] = bits_of(ptx::fma(a, b, ptx::bits_to_float(in[2])));
  out[4] = bits_of(ptx::exp2(a));
  out[5] = bits_of(ptx::log2(a));
  out[6] = bits_of(ptx::reciprocal(a));
  out[7] = ptx::pack<Half::kBFloat16>(a, b);
  out[8] = ptx::pack<Half::kFloat16>(a, b);
  out[9] = bits_of(ptx::widen<Half::kBFloat16>(static_cast<u16>(in[0])));
  out[10] = bits_of(ptx::widen<Half::kFloat16>(static_cast<u16>(in[0])));
  out[11] = bits_of(ptx::tanh(a));
}

/// 256 threads a block, each with two words in and out.
ST_DEVICE void e4m3_conversions(const Params& params) {
  const int at = (ptx::block_index() * 256 + ptx::thread_index()) * 2;
  const u32* in = params.in + at;
  params.out[at] = ptx::widen_e4m3(static_cast<u16>(in[0]));
  params.out[at + 1] = ptx::pack_e4m3(ptx::bits_to_float(in[0]), ptx::bits_to_float(in[1]));
}

template <int kCount>
ST_DEVICE void load_and_write(const Params& params, u32 row) {
  u32 loaded[kCount];
  if (params.arg[0] == kLoad) {
    ptx::load_matrices(loaded, row);
  } else {
    ptx::load_transposed_matrices(loaded, row);
  }
  const int first = ptx::thread_index() * 4;
  for (int i = 0; i < 4; ++i)
    params.out[first + i] = i < kCount ? loaded[i % kCount] : params.in[first + i];
}

/// One warp, and 128 words in and out. Lane l names row 5 * l % 32 of shared memory's 16-byte rows.
/// arg[0] is a Move, and arg[1] the number of matrices that a load takes.
ST_DEVICE void matrices(const Params& params) {
  const int lane = ptx::thread_index();
  const u32 row = shared_at(5 * lane % 32 * 16);
  const u32* in = params.in + lane * 4;
  copy_words(shared_words(), params.in, 128, 32);
  if (params.arg[0] == kLoad || params.arg[0] == kTransposedLoad) {
    if (params.arg[1] == 2) load_and_write<2>(params, row);
    if (params.arg[1] == 4) load_and_write<4>(params, row);
    return;
  }
  if (params.arg[0] == kStore) {
    ptx::store_matrices(row, {in[0], in[1], in[2], in[3]});
  } else {
    ptx::store_transposed_matrices(row, {in[0], in[1]});
  }
  ptx::sync_warp();
  copy_words(params.out, shared_words(), 128, 32);
}

/// One warp copies arg[0] rounds of 128 words through one buffer, and another takes them out.
/// Every third 16 bytes are absent. With arg[1], each word is a copy of its own.
ST_DEVICE void handover(const Params& params) {
  const int lane = ptx::thread_index() % 32;
  const u32 full = shared_at(512);
  const u32 empty = shared_at(520);
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(full, 32);
    ptx::mbarrier_init(empty, 32);
  }
  ptx::sync_block();
  for (int round = 0; round < params.arg[0]; ++round) {
    if (ptx::thread_index() < 32) {
      const u32* source = params.in + round * 128 + lane * 4;
      const bool present = (round * 32 + lane) % 3 != 0;
      ptx::prefetch(source);
      ptx::mbarrier_wait(empty, (round + 1) % 2);
      if (params.arg[1] == 0) {
        ptx::copy_async(shared_at(lane * 16), present ? source : nullptr, present);
      } else if (params.arg[1] == 3) {
        ptx::copy_start_async(shared_at(lane * 16), source, present ? lane % 17 : 0);
      } else if (params.arg[1] == 2) {
        for (int i = 0; i < 4; i += 2) {
          ptx::copy_two_words_async(shared_at(lane * 16 + i * 4), present ? source + i : nullptr,
                                    present);
        }
      } else {
        for (int i = 0; i < 4; ++i) {
          ptx::copy_word_async(shared_at(lane * 16 + i * 4), present ? source + i : nullptr,
                               present);
        }
      }
      ptx::arrive_after_copies(full);
    } else {
      if (!ptx::mbarrier_test(full, round % 2)) ptx::mbarrier_wait(full, round % 2);
      // This phase has ended, and the next cannot yet.
      const bool is_right =
          ptx::mbarrier_test(full, round % 2) && !ptx::mbarrier_test(full, (round + 1) % 2);
      for (int i = lane; i < 128; i += 32) {
        params.out[round * 128 + i] = is_right ? shared_words()[i] : ~0U;
      }
      ptx::mbarrier_arrive(empty);
    }
  }
  ptx::sync_block();
}

/// One warp, and three parts of 128 words in and out. A lane reads what it has copied itself, with
/// no barrier. The first two parts are groups.
ST_DEVICE void own_copies(const Params& params) {
  const int first = ptx::thread_index() * 4;
  const auto write = [&](int part) {
    for (int i = part * 128 + first; i < part * 128 + first + 4; ++i)
      params.out[i] = shared_words()[i];
  };
  const u32* in = params.in + first;
  ptx::HintedCopier(shared_at(first * 4), true).copy(0, in, true);
  ptx::commit_copies();
  ptx::HintedCopier(shared_at(first * 4), false).copy(512, in + 128, true);
  ptx::commit_copies();
  ptx::copy_async(shared_at(1024 + first * 4), in + 256, true);
  ptx::wait_for_copy_groups<1>();
  write(0);
  ptx::wait_for_copy_groups<0>();
  write(1);
  ptx::wait_for_copies();
  write(2);
}

/// Each thread has four words in, and stores them if the first is odd.
ST_DEVICE void chosen_stores(const Params& params) {
  const int thread = ptx::thread_index();
  const device::Words4 words = reinterpret_cast<const device::Words4*>(params.in)[thread];
  ptx::store_if(words.word[0] % 2 == 1, reinterpret_cast<device::Words4*>(params.out) + thread,
                words);
}

template <Source kSource>
inline constexpr ptx::Major kMajor = kSource == kKMajor ? ptx::Major::kK : ptx::Major::kMN;

/// Two warps with two tiles of rows each, and 128 columns. `multiply` takes one step.
template <Source kA, Source kB, class Multiply>
ST_DEVICE void warp_product_if_asked(const Params& params, const Multiply& multiply) {
  if (params.arg[0] != kA || params.arg[1] != kB) return;
  const int warp = ptx::thread_index() / 32;
  float d[2][64] = {};
  ST_NO_UNROLL
  for (int step = 0; step < 4; ++step) {
    u32 a[2][4];
    device::load_a<kMajor<kA>>(a[0], shared_at(0), warp * 32, step);
    device::load_a<kMajor<kA>>(a[1], shared_at(0), warp * 32 + 16, step);
    multiply(d, a, shared_at(kSlabBytes), step);
  }
  ST_UNROLL
  for (int i = 0; i < 128; ++i) {
    const int thread = (2 * warp + i / 64) * 32 + ptx::thread_index() % 32;
    params.out[thread * 64 + i % 64] = bits_of(d[i / 64][i % 64]);
  }
}

/// A step of 128 columns by `mma(d, a, b)`, with b in registers.
template <Source kB, class Mma>
ST_DEVICE auto from_registers(Mma mma) {
  return [=](auto& d, const auto& a, u32 slabs, int step) {
    u32 b[32];
    ST_UNROLL
    for (int j = 0; j < 8; ++j) {
      u32 square[4];
      device::load_b<kMajor<kB>>(square, slabs, 16 * j, step);
      for (int i = 0; i < 4; ++i) b[4 * j + i] = square[i];
    }
    mma(d[0], a[0], b);
    mma(d[1], a[1], b);
  };
}

/// Two warps, and five slabs in: A, then B. arg[0] and arg[1] are their sources, and arg[2] is a
/// WarpProduct.
ST_DEVICE void warp_products(const Params& params) {
  copy_words(shared_words(), params.in, kProductBytes / 4, 64);
  if (params.arg[2] == kBFloat16FromShared) {
    warp_product_if_asked<kKMajor, kKMajor>(params, [](auto& d, auto& a, u32 slabs, int step) {
      device::warp_product<Half::kBFloat16, ptx::Major::kK>(d, a, slabs, 0, step);
    });
    warp_product_if_asked<kKMajor, kMNMajor>(params, [](auto& d, auto& a, u32 slabs, int step) {
      device::warp_product<Half::kBFloat16, ptx::Major::kMN>(d[0], a[0], slabs, 0, step);
      device::warp_product<Half::kBFloat16, ptx::Major::kMN>(d[1], a[1], slabs, 0, step);
    });
  } else if (params.arg[2] == kFloat16FromRegisters) {
    warp_product_if_asked<kMNMajor, kMNMajor>(
        params, from_registers<kMNMajor>(
                    [](auto& d, auto& a, auto& b) { ptx::mma<Half::kFloat16>(d, a, b); }));
  } else {
#if ST_ARCH >= 89
    warp_product_if_asked<kKMajor, kKMajor>(
        params, from_registers<kKMajor>([](auto& d, auto& a, auto& b) { ptx::mma_e4m3(d, a, b); }));
#endif
  }
}

#if ST_ARCH == 90

/// One warp, with a slab in and out. The box at arg[0..4] has arg[6] bytes, and lies at offset
/// arg[5] of the slab. arg[7] picks the load or the store.
ST_DEVICE void tensor_copy(const Params& params) {
  const int* arg = params.arg;
  const ptx::BoxOrigin origin{{arg[0], arg[1], arg[2], arg[3], arg[4]}};
  const u32 barrier = shared_at(kSlabBytes);
  if (ptx::thread_index() == 0) ptx::mbarrier_init(barrier, 1);
  copy_words(shared_words(), params.in, kSlabBytes / 4, 32);
  if (ptx::thread_index() == 0) {
    if (arg[7] == 0) {
      ptx::prefetch_map(params.map);
      ptx::mbarrier_expect_bytes(barrier, arg[6]);
      ptx::tensor_load(shared_at(arg[5]), params.map, origin, barrier);
    } else {
      ptx::tensor_store(params.map, origin, shared_at(arg[5]));
      ptx::wait_for_tensor_stores();
    }
    ptx::mbarrier_arrive(barrier);
  }
  ptx::mbarrier_wait(barrier, 0);
  copy_words(params.out, shared_words(), kSlabBytes / 4, 32);
}

/// Moves `arg[0]` runs of `arg[1]` words through one buffer, and scrambles them there.
ST_DEVICE void bulk_copies(const Params& params) {
  const int words = params.arg[1];
  const u32 barrier = shared_at(words * 4);
  if (ptx::thread_index() == 0) ptx::mbarrier_init(barrier, 1);
  ptx::fence_async_proxy();
  for (int run = 0; run < params.arg[0]; ++run) {
    ptx::bulk_load(shared_at(0), params.in + run * words, words * 4, barrier);
    ptx::mbarrier_wait(barrier, run % 2);
    for (int i = ptx::thread_index(); i < words; i += 32) {
      shared_words()[i] = scramble(shared_words()[i]);
    }
    ptx::fence_async_proxy();
    ptx::bulk_store(params.out + run * words, shared_at(0), words * 4);
    ptx::wait_for_bulk_reads();
  }
  ptx::wait_for_bulk_stores();
  ptx::fence_async_proxy_global();
  if (ptx::thread_index() == 31) params.out[params.arg[0] * words] = params.out[0];
}

/// Names 16 of the 64 summed elements of the slabs from `first_slab` on.
ST_DEVICE u64 descriptor(int first_slab, Source source, int step) {
  const u64 start = shared_at(first_slab * kSlabBytes + step * (source == kKMajor ? 32 : 2048));
  const u64 leading_offset = source == kKMajor ? 16 : kSlabBytes;
  const u64 stride_offset = 1024;
  return start >> 4 | (leading_offset >> 4) << 16 | (stride_offset >> 4) << 32 | u64{1} << 62;
}

/// Starts, as one group, the product of slab 0 and the slabs from `b_slab` on.
template <Half kType, Source kA, Source kB, int kCount>
ST_DEVICE void start_product(float (&d)[kCount], int b_slab) {
  u32 a[4][4];
  if constexpr (kA == kRegisters) {
    const int lane = ptx::thread_index() % 32;
    const int row = ptx::thread_index() / 32 * 16 + lane % 16;
    ST_UNROLL
    for (int step = 0; step < 4; ++step) {
      ptx::load_matrices(a[step], shared_at(row * 128 + ((2 * step + lane / 16) ^ row % 8) * 16));
    }
  }
  // The first step must ignore what the accumulators hold.
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) d[i] = ptx::bits_to_float(0x7FFFFFFF);
  ptx::pin(d);
  ptx::wgmma_fence();
  ST_UNROLL
  for (int step = 0; step < 4; ++step) {
    const u64 b = descriptor(b_slab, kB, step);
    if constexpr (kA == kRegisters) {
      ptx::wgmma<kType, kMajor<kB>>(d, a[step], b, step > 0);
    } else {
      ptx::wgmma<kType, kMajor<kA>, kMajor<kB>>(d, descriptor(0, kA, step), b, step > 0);
    }
  }
  ptx::wgmma_commit();
}

template <int kCount>
ST_DEVICE void write_accumulators(u32* out, float (&d)[kCount]) {
  ptx::pin(d);
  ST_UNROLL
  for (int i = 0; i < kCount; ++i) out[ptx::thread_index() * kCount + i] = bits_of(d[i]);
}

template <Half kType, Source kA, Source kB, int kColumns>
ST_DEVICE void product_if_asked(const Params& params) {
  if (params.arg[0] != kA || params.arg[1] != kB || params.arg[2] != kColumns) return;
  float d[kColumns / 2];
  start_product<kType, kA, kB>(d, 1);
  ptx::wgmma_wait<0>();
  write_accumulators(params.out, d);
}

template <Half kType, Source kA, Source kB, int... kColumns>
ST_DEVICE void products_if_asked(const Params& params) {
  (product_if_asked<kType, kA, kB, kColumns>(params), ...);
}

/// One warpgroup, and five slabs in: A, then B. arg[0..2] are their sources and N.
template <Half kType>
ST_DEVICE void product(const Params& params) {
  copy_words(shared_words(), params.in, kProductBytes / 4, 128);
  products_if_asked<kType, kKMajor, kKMajor, 8, 16, 24, 32, 64, 128>(params);
  products_if_asked<kType, kMNMajor, kKMajor, 8, 16, 24, 32, 64>(params);
  products_if_asked<kType, kKMajor, kMNMajor, 64, 128, 192>(params);
  products_if_asked<kType, kRegisters, kMNMajor, 64, 128, 192, 256>(params);
  products_if_asked<kType, kRegisters, kKMajor, 64, 128>(params);
}

/// As `product`, with two K-major products of 64 columns in flight; the older is read first.
ST_DEVICE void two_products(const Params& params) {
  copy_words(shared_words(), params.in, kProductBytes / 4, 128);
  float older[32];
  float newer[32];
  start_product<Half::kBFloat16, kKMajor, kKMajor>(older, 1);
  start_product<Half::kBFloat16, kKMajor, kKMajor>(newer, 2);
  ptx::wgmma_wait<1>();
  write_accumulators(params.out, older);
  ptx::wgmma_wait<0>();
  write_accumulators(params.out + 128 * 32, newer);
}

/// One warpgroup, and slabs of 128 e4m3 numbers a row in: one of A, then those of B.
template <int kColumns>
ST_DEVICE void e4m3_product(const Params& params) {
  copy_words(shared_words(), params.in, kProductBytes / 4, 128);
  float d[kColumns / 2];
  ptx::wgmma_fence();
  ST_UNROLL
  for (int step = 0; step < 4; ++step) {
    ptx::wgmma_e4m3(d, descriptor(0, kKMajor, step), descriptor(1, kKMajor, step), step > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  write_accumulators(params.out, d);
}

#endif

}  // namespace sparsetile::probe
