#pragma once

// The state of the running block, which the instructions share.

#include <fmt/format.h>

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gpu/launch.h"
#include "model/instructions.h"
#include "scheduler.h"

namespace sparsetile::model {

/// As on the card, which keeps the first kilobyte for itself.
inline constexpr u32 kFirstSharedAddress = 1024;
inline constexpr int kMaxSharedBytes = 232448;
/// What a swizzle moves as one, and what cp.async copies.
inline constexpr u32 kChunkBytes = 16;

/// The 128-byte swizzle: address bits 7 to 9 flip bits 4 to 6.
constexpr u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

/// Ends the launch for a kernel's mistake, and adds where in the kernel it was made.
[[noreturn]] void report_fault(const std::string& message);

template <class... Args>
[[noreturn]] void fault(fmt::format_string<Args...> text, Args&&... args) {
  report_fault(fmt::format(text, std::forward<Args>(args)...));
}

/// Fills memory with what reads as NaN in every floating type, and as a huge index.
void poison(void* memory, std::size_t bytes);

/// Faults unless the bytes lie within one gpu::Buffer.
void check_global(std::string_view instruction, const void* address, std::size_t bytes);

struct Mbarrier {
  int arrivals = 0;
  int missing_arrivals = 0;
  i64 missing_bytes = 0;
  u32 phase = 0;
  Channel channel;
};

struct NamedBarrier {
  int expected_threads = 0;
  /// One for each warp that has come.
  std::vector<bool*> votes;
  /// For warps that come and do not wait.
  std::array<bool, 32> unused_votes{};
  Channel channel;
};

struct AsyncCopy {
  u8* target = nullptr;
  const void* source = nullptr;
  int bytes = 0;
  /// Zeros follow them.
  int source_bytes = 0;
};

struct Thread {
  std::vector<AsyncCopy> copies;
  /// The number of copies that came before `copies`, and have landed.
  std::size_t landed_copies = 0;
  /// For each group that no wait has covered, the number of copies up to its end.
  std::vector<std::size_t> copy_groups;
  std::vector<std::function<void()>> tensor_stores;
  bool must_wait_for_stores = false;
};

/// One warp's 16 rows of a wgmma.
struct Product {
  WgmmaForm form;
  std::array<float*, kLanes> accumulators{};
  bool a_in_registers = false;
  std::array<std::array<u32, 4>, kLanes> a_registers{};
  int group = 0;
};

struct Warp {
  /// The warp-wide instruction at which lanes are gathering, and their operands.
  const char* instruction = nullptr;
  std::array<void*, kLanes> operands{};
  Channel gathered;

  int live_lanes = kLanes;
  int registers = 0;
  std::deque<Product> products;
  int committed_groups = 0;
  /// One more than the latest group with a product that no wait has covered, or zero.
  int unawaited_groups = 0;
};

struct Block {
  Block(const gpu::KernelSpec& spec, const gpu::Grid& grid, int index, u64 seed);

  /// Runs the kernel on every thread. Throws DeviceError for its mistakes.
  void run(void (*kernel)(const void*), const void* params);

  Thread& thread() { return threads[scheduler.thread()]; }
  int warp_index() const { return scheduler.thread() / kLanes; }
  Warp& warp() { return warps[warp_index()]; }

  /// The bytes at a shared address, after a check of their range and alignment.
  u8* shared(std::string_view instruction, u32 address, u32 bytes, u32 alignment) const {
    if (address % alignment != 0 || address < kFirstSharedAddress ||
        u64{address} + bytes > kFirstSharedAddress + shared_bytes) {
      refuse_shared(instruction, address, bytes, alignment);
    }
    return shared_start + (address - kFirstSharedAddress);
  }
  [[noreturn]] void refuse_shared(std::string_view instruction, u32 address, u32 bytes,
                                  u32 alignment) const;

  Scheduler scheduler;
  int index;
  int count;
  u8* shared_start;
  u32 shared_bytes;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int live_warps;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, Mbarrier> mbarriers;
  /// Each quarter of the multiprocessor has its own registers, and every fourth warp.
  std::array<int, kWarpgroupWarps> spare_registers{};
  Channel register_pool;
};

Block& running_block();

/// Makes the calling lane wait for its warp, and tells whether it came last.
bool gather_warp(const char* instruction, void* operands);

/// A warp-wide instruction. Once all lanes have come, one calls `act` with a function from a lane's
/// number to its operands.
template <class Operands, class Act>
void as_warp(const char* instruction, Operands& mine, const Act& act) {
  if (!gather_warp(instruction, &mine)) return;
  Block& block = running_block();
  Warp& warp = block.warp();
  act([&](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  block.scheduler.wake(warp.gathered);
  block.scheduler.yield();
}

/// Opens barrier 0 if every warp that has not exited waits there.
void release_block_barrier();

// For the copies, whose completion counts on an mbarrier.
Mbarrier& mbarrier_at(u32 address);
void count_on_mbarrier(u32 address, int arrivals, i64 bytes);

}  // namespace sparsetile::model
