#pragma once

// The kernels that run between steps. Both read their orders straight from pinned host memory.

#include "device/ptx/thread.cuh"
#include "kv_cache/kernels/prepare.h"

namespace sparsetile::kv {

/// A block for each entry, and one more for the absent sequences.
ST_DEVICE void prepare_step(const PrepareParams& params) {
  const Team team{ptx::thread_index(), kThreads};
  const i32 b = ptx::block_index();
  if (b == params.count) {
    write_absent(params, team);
    return;
  }
  i32* words = reinterpret_cast<i32*>(ptx::shared_memory());
  if (team.member < kWordsOf<Entry>) {
    words[team.member] = params.message[b * kWordsOf<Entry> + team.member];
  }
  ptx::sync_block();
  const Entry entry = *reinterpret_cast<const Entry*>(words);
  patch_pages(params, entry, b, team);
  ptx::sync_block();
  write_tables(params, entry, b, team);
}

template <class Word>
ST_DEVICE void copy_words(const u8* from, u8* to, i64 bytes) {
  const i64 words = bytes / static_cast<i64>(sizeof(Word));
  for (i64 i = ptx::thread_index(); i < words; i += kThreads) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
}

/// A block for each pool, layer and copy. Copies in order share one block, in which a thread has
/// the same bytes of every slot and so needs no barrier.
ST_DEVICE void copy_slots(const CopyParams& params) {
  const Pool& from = params.from[ptx::block_index() % kPools];
  const Pool& to = params.to[ptx::block_index() % kPools];
  const i32 layer = ptx::block_index() / kPools % params.layers;
  const i32 first = ptx::block_index() / kPools / params.layers;
  ST_NO_UNROLL
  for (i32 i = first; i < (params.in_order ? params.count : first + 1); ++i) {
    const Copy copy = params.copies[i];
    const u8* source = from.data + layer * from.layer_bytes + copy.from * from.slot_bytes;
    u8* target = to.data + layer * to.layer_bytes + copy.to * to.slot_bytes;
    if (from.slot_bytes % sizeof(device::Words4) == 0) {
      copy_words<device::Words4>(source, target, copy.slots * from.slot_bytes);
    } else {
      copy_words<u8>(source, target, copy.slots * from.slot_bytes);
    }
  }
}

}  // namespace sparsetile::kv
