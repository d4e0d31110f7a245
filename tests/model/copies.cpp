// cp.async and tensor copies. A copy's target is poisoned from its issue until it lands, so that
// reading either too early or too late gives NaN.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "block.h"
#include "tensor_layout.h"

namespace sparsetile::model {
namespace {

void land(const AsyncCopy& copy) {
  std::memset(copy.target, 0, copy.bytes);
  std::copy_n(static_cast<const u8*>(copy.source), copy.source_bytes, copy.target);
}

/// Lands the thread's copies until `total` of them have landed.
void land_copies(Thread& thread, std::size_t total) {
  if (total <= thread.landed_copies) return;
  const auto end = thread.copies.begin() + static_cast<i64>(total - thread.landed_copies);
  std::for_each(thread.copies.begin(), end, land);
  thread.copies.erase(thread.copies.begin(), end);
  thread.landed_copies = total;
}

/// Sixteen bytes of a box, of which the first `bytes` lie within the tensor.
struct BoxChunk {
  u8* shared = nullptr;
  u8* global = nullptr;
  std::size_t bytes = 0;
};

TensorLayout layout_of(const char* instruction, const device::TensorMap& map) {
  TensorLayout layout;
  std::memcpy(static_cast<void*>(&layout), &map, sizeof layout);
  if (layout.mark != TensorLayout::kMark) fault("{}: the tensor map was never made", instruction);
  return layout;
}

std::vector<BoxChunk> chunks_of_box(const char* instruction, const device::TensorMap& map,
                                    const int* origin, u32 address) {
  constexpr int kLast = TensorLayout::kRank - 1;
  const Block& block = running_block();
  const TensorLayout layout = layout_of(instruction, map);
  const i64 row_start = i64{origin[kLast]} * layout.element_bytes;
  const i64 row_end = row_start + i64{layout.box[kLast]} * layout.element_bytes;
  const i64 tensor_row_bytes = layout.extents[kLast] * layout.element_bytes;
  if (row_start % kChunkBytes != 0) {
    fault("{}: column {} is not aligned to 16 bytes", instruction, origin[kLast]);
  }
  block.shared(instruction, address, 0, 128);

  std::vector<BoxChunk> chunks;
  const int rows = layout.box[0] * layout.box[1] * layout.box[2] * layout.box[3];
  for (int row = 0; row < rows; ++row) {
    bool inside = true;
    i64 offset = 0;
    for (int axis = kLast - 1, rest = row; axis >= 0; rest /= layout.box[axis--]) {
      const i64 at = i64{origin[axis]} + rest % layout.box[axis];
      inside = inside && at >= 0 && at < layout.extents[axis];
      if (inside) offset += at * layout.stride_bytes[axis];
    }
    for (i64 byte = row_start; byte < row_end; byte += kChunkBytes, address += kChunkBytes) {
      BoxChunk& chunk = chunks.emplace_back();
      chunk.shared = block.shared(instruction, layout.swizzle ? swizzled(address) : address,
                                  kChunkBytes, kChunkBytes);
      if (!inside || byte < 0 || byte >= tensor_row_bytes) continue;
      chunk.global = layout.base + offset + byte;
      chunk.bytes = std::min<i64>(kChunkBytes, tensor_row_bytes - byte);
      check_global(instruction, chunk.global, chunk.bytes);
    }
  }
  return chunks;
}

void start_copy(u32 target, const void* source, int source_bytes, int bytes) {
  Block& block = running_block();
  if (source_bytes < 0 || source_bytes > bytes) {
    fault("copy_async: reads {} of {} bytes", source_bytes, bytes);
  }
  if (source_bytes > 0) {
    if (reinterpret_cast<std::uintptr_t>(source) % bytes != 0) {
      fault("copy_async: source {} is not aligned to {} bytes", source, bytes);
    }
    check_global("copy_async", source, source_bytes);
  }
  const AsyncCopy copy{block.shared("copy_async", target, bytes, bytes), source, bytes,
                       source_bytes};
  if (block.scheduler.copy_completes_now()) {
    land(copy);
  } else {
    poison(copy.target, bytes);
    block.thread().copies.push_back(copy);
  }
}

void start_store(std::function<void()> store) {
  Block& block = running_block();
  block.thread().must_wait_for_stores = true;
  if (block.scheduler.copy_completes_now()) {
    store();
  } else {
    block.thread().tensor_stores.push_back(std::move(store));
  }
}

/// Gives the copy's shared memory.
u8* check_bulk_copy(const char* instruction, u32 shared, const void* global, u32 bytes) {
  if (bytes == 0 || (reinterpret_cast<std::uintptr_t>(global) | bytes) % kChunkBytes != 0) {
    fault("{}: {} bytes at {} are not whole, aligned runs of 16", instruction, bytes, global);
  }
  check_global(instruction, global, bytes);
  return running_block().shared(instruction, shared, bytes, kChunkBytes);
}

}  // namespace

void copy_async(u32 target, const void* source, bool present) {
  start_copy(target, source, present ? kChunkBytes : 0, kChunkBytes);
}

void copy_start_async(u32 target, const void* source, int bytes) {
  start_copy(target, source, bytes, kChunkBytes);
}

void copy_two_words_async(u32 target, const void* source, bool present) {
  start_copy(target, source, present ? sizeof(u64) : 0, sizeof(u64));
}

void copy_word_async(u32 target, const void* source, bool present) {
  start_copy(target, source, present ? sizeof(u32) : 0, sizeof(u32));
}

void arrive_after_copies(u32 barrier) {
  Block& block = running_block();
  Thread& thread = block.thread();
  const std::size_t total = thread.landed_copies + thread.copies.size();
  block.scheduler.defer(mbarrier_at(barrier).channel, [&thread, total, barrier] {
    land_copies(thread, total);
    count_on_mbarrier(barrier, 1, 0);
  });
  yield();
}

void wait_for_copies() {
  Block& block = running_block();
  Thread& thread = block.thread();
  if (!thread.copies.empty()) block.scheduler.await_engine();
  land_copies(thread, thread.landed_copies + thread.copies.size());
}

void commit_copies() {
  Thread& thread = running_block().thread();
  thread.copy_groups.push_back(thread.landed_copies + thread.copies.size());
}

void wait_for_copy_groups(int pending_groups) {
  Block& block = running_block();
  Thread& thread = block.thread();
  if (std::ssize(thread.copy_groups) <= pending_groups) return;
  const auto end = thread.copy_groups.end() - pending_groups;
  const std::size_t total = end[-1];
  thread.copy_groups.erase(thread.copy_groups.begin(), end);
  if (total > thread.landed_copies) block.scheduler.await_engine();
  land_copies(thread, total);
}

void prefetch(const void* address) { check_global("prefetch", address, 1); }

void tensor_load(u32 target, const device::TensorMap& map, const int* origin, u32 barrier) {
  std::vector<BoxChunk> chunks = chunks_of_box("tensor_load", map, origin, target);
  for (const BoxChunk& chunk : chunks) poison(chunk.shared, kChunkBytes);
  Channel& channel = mbarrier_at(barrier).channel;
  running_block().scheduler.defer(channel, [chunks = std::move(chunks), barrier] {
    for (const BoxChunk& chunk : chunks) {
      std::fill_n(chunk.shared, kChunkBytes, 0);
      std::copy_n(chunk.global, chunk.bytes, chunk.shared);
    }
    count_on_mbarrier(barrier, 0, std::ssize(chunks) * kChunkBytes);
  });
  yield();
}

void tensor_store(const device::TensorMap& map, const int* origin, u32 source) {
  if (*std::min_element(origin, origin + TensorLayout::kRank) < 0) {
    fault("tensor_store: a box may not start at a negative coordinate");
  }
  start_store([chunks = chunks_of_box("tensor_store", map, origin, source)] {
    for (const BoxChunk& chunk : chunks) std::copy_n(chunk.shared, chunk.bytes, chunk.global);
  });
}

void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier) {
  u8* const shared = check_bulk_copy("bulk_load", target, source, bytes);
  poison(shared, bytes);
  running_block().scheduler.defer(mbarrier_at(barrier).channel, [=] {
    std::memcpy(shared, source, bytes);
    count_on_mbarrier(barrier, 0, bytes);
  });
  yield();
}

void bulk_store(void* target, u32 source, u32 bytes) {
  const u8* const shared = check_bulk_copy("bulk_store", source, target, bytes);
  start_store([=] { std::memcpy(target, shared, bytes); });
}

void wait_for_tensor_stores() {
  Block& block = running_block();
  Thread& thread = block.thread();
  if (!thread.tensor_stores.empty()) block.scheduler.await_engine();
  for (const auto& store : thread.tensor_stores) store();
  thread.tensor_stores.clear();
  thread.must_wait_for_stores = false;
}

}  // namespace sparsetile::model
