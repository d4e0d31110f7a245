#include "block.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdint>

#include "backtrace.h"
#include "sparsetile/error.h"

namespace sparsetile::model {
namespace {

Block* current_block = nullptr;

/// Shared memory lies amid poisoned bytes, so that AddressSanitizer sees even a far miss.
u8* prepare_shared_memory(u32 bytes) {
  constexpr std::size_t kMargin = std::size_t{256} << 10;
  alignas(1024) static std::array<u8, kMargin + kMaxSharedBytes + kMargin> arena;
  u8* start = arena.data() + kMargin;
  __asan_poison_memory_region(arena.data(), arena.size());
  __asan_unpoison_memory_region(start, bytes);
  poison(start, bytes);
  return start;
}

/// What the launch bounds give each thread.
int initial_registers(const gpu::KernelSpec& spec) {
  return std::min(256, 65536 / (spec.threads * spec.resident_blocks) / 8 * 8);
}

void exit_thread(Block& block) {
  Warp& warp = block.warp();
  if (block.thread().must_wait_for_stores) fault("a thread exits with tensor stores in flight");
  if (warp.unawaited_groups != 0) fault("a thread exits with a wgmma in flight");
  if (--warp.live_lanes == 0) {
    --block.live_warps;
    release_block_barrier();
  }
}

}  // namespace

void report_fault(const std::string& message) {
  const std::string place = kernel_backtrace();
  if (place.empty()) throw DeviceError(message);
  throw DeviceError(fmt::format("{}\n  in thread {}{}", message, thread_index(), place));
}

void poison(void* memory, std::size_t bytes) {
  u8* target = static_cast<u8*>(memory);
  for (std::size_t i = 0; i < bytes; ++i) target[i] = i % 2 == 0 ? 0xFF : 0x7F;
}

Block::Block(const gpu::KernelSpec& spec, const gpu::Grid& grid, int index, u64 seed)
    : scheduler(spec.threads, seed),
      index(index),
      count(static_cast<int>(grid.blocks)),
      shared_start(prepare_shared_memory(grid.shared_bytes)),
      shared_bytes(grid.shared_bytes),
      threads(spec.threads),
      warps(spec.threads / kLanes),
      live_warps(spec.threads / kLanes) {
  for (Warp& warp : warps) warp.registers = initial_registers(spec);
}

void Block::run(void (*kernel)(const void*), const void* params) {
  current_block = this;
  scheduler.run([&] {
    kernel(params);
    exit_thread(*this);
  });
  for (const Thread& thread : threads) {
    if (!thread.copies.empty()) fault("the block exits with copies in flight");
  }
}

void Block::refuse_shared(std::string_view instruction, u32 address, u32 bytes,
                          u32 alignment) const {
  const i64 offset = i64{address} - kFirstSharedAddress;
  if (address % alignment != 0) {
    fault("{}: shared offset {} is not aligned to {} bytes", instruction, offset, alignment);
  }
  fault("{}: {} bytes at offset {} lie outside the {} bytes of shared memory", instruction, bytes,
        offset, shared_bytes);
}

Block& running_block() { return *current_block; }

bool gather_warp(const char* instruction, void* operands) {
  Block& block = running_block();
  Warp& warp = block.warp();
  if (!warp.gathered.sleepers.empty() && warp.instruction != instruction) {
    fault("the lanes of a warp diverge: one waits for {}, another for {}", warp.instruction,
          instruction);
  }
  warp.instruction = instruction;
  warp.operands[block.scheduler.thread() % kLanes] = operands;
  if (warp.gathered.sleepers.size() == kLanes - 1) return true;
  block.scheduler.sleep(warp.gathered, {instruction});
  return false;
}

int thread_index() { return running_block().scheduler.thread(); }
int block_index() { return running_block().index; }
int block_count() { return running_block().count; }
u8* shared_memory() { return running_block().shared_start; }
void yield() { running_block().scheduler.yield(); }

u32 shared_address(const void* pointer) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(shared_memory());
  if (offset > kMaxSharedBytes) fault("shared_address: {} is not in shared memory", pointer);
  return kFirstSharedAddress + static_cast<u32>(offset);
}

}  // namespace sparsetile::model
