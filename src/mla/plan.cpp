#include "mla/plan.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {
namespace {

constexpr std::string_view kOperation = "sparse_mla";
constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
constexpr std::size_t kWorkspaceAlignment = 256;

void check_limits(const Problem& problem) {
  if (problem.source.pages() != nullptr || problem.extra || problem.q_starts) {
    fail<Unsupported>(problem.operation, "pages, extra and q_starts have no GPU kernel yet");
  }
  if (problem.q.dtype == DType::kFloat32) {
    fail<Unsupported>(kOperation, "q is float32, expected bfloat16 or float16 on the GPU");
  }
  const auto check_size = [](std::string_view name, std::int64_t size, int most) {
    if (size < kGpuDimMultiple || size > most || size % kGpuDimMultiple != 0) {
      fail<Unsupported>(kOperation, "{} is {}, expected a multiple of {} up to {} on the GPU", name,
                        size, kGpuDimMultiple, most);
    }
  };
  check_size("the head size", problem.head_dim(), kMaxGpuHeadDim);
  check_size("value_dim", problem.value_dim(), kMaxGpuValueDim);
  if (problem.keys() > kMaxInt32) {
    fail<Unsupported>(kOperation, "kv has {} rows, expected at most {} on the GPU", problem.keys(),
                      kMaxInt32);
  }
  if (problem.batch() > kMaxRows / problem.heads() / problem.queries()) {
    fail<Unsupported>(kOperation, "q has shape {}, expected at most {} queries x heads on the GPU",
                      to_string(problem.q.shape), kMaxRows);
  }
}

bool has_aligned_rows(const Tensor& kv) {
  const auto aligned = [&](int axis) {
    return kv.shape[axis] <= 1 || kv.strides[axis] % device::kPieceColumns == 0;
  };
  // The gather multiplies a row by its stride in bytes with one 32-bit instruction.
  const bool short_stride = kv.shape[1] <= 1 || std::abs(kv.strides[1]) <= kMaxInt32 / 2;
  return kv.shape[1] == 0 ||
         (reinterpret_cast<std::uintptr_t>(kv.data) % device::kPieceBytes == 0 && aligned(0) &&
          aligned(1) && aligned(2) && kv.strides[3] == 1 && short_stride);
}

std::size_t reserve(Plan& plan, std::int64_t count, std::size_t element_bytes) {
  const std::size_t offset = round_up(plan.workspace_bytes, kWorkspaceAlignment);
  plan.workspace_bytes = offset + static_cast<std::size_t>(count) * element_bytes;
  return offset;
}

Pass make_pass(const Problem& problem, const gpu::DeviceFacts& facts, int tile_queries,
               int tile_heads, const Storage& storage) {
  Tiling tiling{};
  tiling.groups = static_cast<int>(problem.groups());
  tiling.queries = static_cast<int>(problem.queries());
  tiling.group_heads = static_cast<int>(problem.group_heads());
  tiling.tile_queries = tile_queries;
  tiling.tile_heads = tile_heads;
  tiling.query_tiles = ceil_div(tiling.queries, tile_queries);
  tiling.head_blocks = ceil_div(tiling.group_heads, tile_heads);
  tiling.items =
      static_cast<int>(problem.batch()) * tiling.groups * tiling.query_tiles * tiling.head_blocks;
  return {tiling, {std::min(tiling.items, facts.multiprocessors), storage.bytes()}, {}, {}};
}

void plan_sharing(Plan& plan, const Problem& problem, const gpu::DeviceFacts& facts) {
  const int heads = plan.variant.group_heads;
  const int tile_queries = static_cast<int>(
      std::min<std::int64_t>({kWideRows / heads, kMaxTileQueries, problem.queries()}));
  if (problem.batch_invariant || tile_queries < 2 || problem.picks() == 0 || problem.keys() == 0) {
    return;
  }
  Sharing sharing{.wide = make_pass(problem, facts, tile_queries, heads, wide_storage())};
  const std::int64_t items = sharing.wide.tiling.items;
  const std::int64_t capacity = round_up<std::int64_t>(
      std::min<std::int64_t>(problem.keys(), largest_paying_union(tile_queries * problem.picks())),
      kTileKeys);
  const UnionStorage storage{problem.keys(), tile_queries, capacity};
  // Too few tiles would leave multiprocessors idle that single queries can fill.
  if (items < facts.multiprocessors || storage.bytes() > facts.shared_bytes) return;

  sharing.capacity = static_cast<int>(capacity);
  sharing.union_shared_bytes = static_cast<int>(storage.bytes());
  sharing.sizes_at = reserve(plan, items, sizeof(i32));
  sharing.rows_at = reserve(plan, items * capacity, sizeof(i32));
  sharing.masks_at = reserve(plan, items * storage.mask_words(), sizeof(u32));
  for (Pass* pass : {&sharing.wide, &plan.alone}) {
    pass->counters_at = reserve(plan, 1, sizeof(WorkCounters));
    pass->list_at = reserve(plan, pass->tiling.items, sizeof(i32));
  }
  plan.sharing = sharing;
}

std::optional<std::size_t> plan_staging(Plan& plan, const Tensor& tensor, std::int64_t groups) {
  if (gpu::fits_tensor_map(split_heads(tensor, groups))) return std::nullopt;
  return reserve(plan, element_count(tensor.shape), size_of(tensor.dtype));
}

}  // namespace

int narrow_heads(int group_heads) {
  return group_heads <= NarrowScratch::kMaxHeads ? round_up(group_heads, 8) : 0;
}

Tensor split_heads(const Tensor& tensor, std::int64_t groups) {
  Tensor view = with_unit_axis(tensor, 2);
  view.shape[2] = groups;
  view.shape[3] /= groups;
  view.strides[2] = view.shape[3] * view.strides[3];
  return view;
}

Plan make_plan(const Problem& problem, const gpu::DeviceFacts& facts) {
  check_limits(problem);
  Plan plan;
  plan.variant = {problem.q.dtype, static_cast<int>(problem.head_dim()),
                  static_cast<int>(problem.value_dim()), static_cast<int>(problem.group_heads()),
                  has_aligned_rows(*problem.source.tensor())};
  if (const int heads = narrow_heads(plan.variant.group_heads); heads != 0) {
    plan.alone = make_pass(problem, facts, 1, heads, narrow_storage(heads));
    plan_sharing(plan, problem, facts);
  } else {
    plan.alone = make_pass(problem, facts, 1, kWideRows, wide_storage());
  }
  if (!plan.sharing && plan.alone.tiling.items > plan.alone.grid.blocks) {
    plan.alone.counters_at = reserve(plan, 1, sizeof(WorkCounters));
  }
  plan.q_at = plan_staging(plan, problem.q, problem.groups());
  plan.out_at = plan_staging(plan, problem.out, problem.groups());
  return plan;
}

}  // namespace sparsetile::mla
