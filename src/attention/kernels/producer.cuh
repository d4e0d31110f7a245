#pragma once

// Warps 0 to 3: all that comes before the products. block.cuh has the roles.

#include "attention/kernels/converters.cuh"
#include "attention/kernels/loaders.cuh"
#include "attention/kernels/one_round.cuh"
#include "attention/kernels/planner.cuh"

namespace sparsetile::attn {

/// Every thread of the block calls it first.
template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void init_block() {
  constexpr int kConsumers = Block::kConsumerWarps;
  if (ptx::thread_index() == 0) {
    Block::queue().init(1, kGroupWarps - 1 + kConsumers);
    Block::queries().init(QueryLoader::kArrivals, kConsumers);
    Block::landing_keys().init(KeyLoader::kArrivals, kConsumers);
    Block::landing_values().init(KeyLoader::kArrivals, kConsumers);
    if constexpr (Block::kConverts) Block::keys().init_full(kKeyArrivals);
    if constexpr (Block::kWidens) Block::values().init_full(kConverters);
    ptx::fence_async_proxy();
  }
  ptx::sync_block();
}

/// The tensors that one warp loads.
enum Loads : u8 { kLoadsQueries = 1, kLoadsKeys = 2, kLoadsValues = 4, kLoadsAll = 7 };

template <class Block, class QueryLoader, class KeyLoader, Loads kLoads>
ST_DEVICE void load_steps(const AttentionParams& params) {
  if constexpr ((kLoads & kLoadsKeys) != 0) KeyLoader::prepare(params.k.map);
  if constexpr ((kLoads & kLoadsValues) != 0) KeyLoader::prepare(params.v.map);
  if constexpr ((kLoads & kLoadsQueries) != 0) QueryLoader::prepare(params.packed_q);
  u32 items = 0;
  for (u32 number = 0;; ++number) {
    const u32 flags = Block::await_step(number);
    if (flags & Step::kStop) break;
    const Step& step = Block::entry(number);
    if constexpr ((kLoads & kLoadsKeys) != 0) {
      KeyLoader::template load_keys<Landing<Block::kKeys, Block::kDepthSlabs, Block::kWidens>>(
          params, params.k, step, 0, Block::at(Block::key_buffer(number)), Block::landing_keys(),
          number);
    }
    if constexpr ((kLoads & kLoadsQueries) != 0) {
      if (flags & Step::kFirst) {
        QueryLoader::template load_queries<Landing<Block::kRows, Block::kDepthSlabs>>(
            params, step.item, Block::at(Block::query_buffer(items)), Block::queries(), items);
        ++items;
      }
    }
    if constexpr ((kLoads & kLoadsValues) != 0) {
      KeyLoader::template load_keys<Landing<Block::kKeys, Block::kWidthSlabs, Block::kWidens>>(
          params, params.v, step, step.item.column, Block::at(Block::value_buffer(number)),
          Block::landing_values(), number);
    }
    Block::queue().release(number);
  }
  QueryLoader::finish();
  KeyLoader::finish();
}

/// Comes before `produce`, and before the warps give registers away.
template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void prepare_to_produce(const AttentionParams& params) {
  if (params.one_round.jobs == 0) return;
  // No scheduler runs while the maps come.
  QueryLoader::prepare(params.packed_q);
  KeyLoader::prepare(params.k.map);
  KeyLoader::prepare(params.v.map);
  schedule_one_round<Block>(params);
}

template <class Block, class QueryLoader, class KeyLoader>
ST_DEVICE void produce(const AttentionParams& params) {
  const int warp = warp_index();
  if (warp == 0) {
    Planner<Block>(params).run();
  } else if constexpr (Block::kConverts) {
    if (warp == 1) {
      load_steps<Block, QueryLoader, KeyLoader, kLoadsAll>(params);
    } else {
      convert_steps<Block>(params);
    }
  } else if (warp == 1) {
    load_steps<Block, QueryLoader, KeyLoader, kLoadsQueries>(params);
  } else if (warp == 2) {
    load_steps<Block, QueryLoader, KeyLoader, kLoadsKeys>(params);
  } else {
    load_steps<Block, QueryLoader, KeyLoader, kLoadsValues>(params);
  }
}

}  // namespace sparsetile::attn
