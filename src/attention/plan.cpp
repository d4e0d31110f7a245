#include "attention/plan.h"

#include <algorithm>
#include <cstdint>

#include "core/errors.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"

namespace sparsetile::attn {
namespace {

constexpr std::string_view kOperation = "attention";
constexpr std::int64_t kMaxItems = std::int64_t{1} << 30;
constexpr std::size_t kWorkspaceAlignment = 256;

constexpr int kSharedBytes = 227 * 1024;
/// Of a consumer thread's registers, those that fragments may take.
constexpr int kFragmentRegisters = 192;
constexpr int kDepthMultiple = 32;
constexpr int kMaxWidth = 256;
constexpr int kMostKeys = 128;
constexpr int kFewestKeys = 32;

/// The keys and values that are in use together should stay in L2.
constexpr std::int64_t kSectionBytes = std::int64_t{16} << 20;
/// Sorting evens out the blocks' work only if each draws several items of a section.
constexpr std::int64_t kSectionItemsPerBlock = 4;

/// For out and the scores in float32, and two steps' weights in 16 bits.
int fragment_registers(const Tiles& tiles) { return tiles.width / 2 + tiles.keys; }

bool fits(const Tiles& tiles) {
  return tiles.shared_bytes() <= kSharedBytes && fragment_registers(tiles) <= kFragmentRegisters;
}

bool fits_copy_engine(const Tensor& tensor, int rows) {
  if (tensor.shape[1] == 0 || !gpu::fits_tensor_map(tensor)) return false;
  // The map starts before the tensor, at an address that is never read but must not wrap.
  const Tensor view = sliding_rows(tensor, rows);
  return reinterpret_cast<std::uintptr_t>(view.data) <
         reinterpret_cast<std::uintptr_t>(tensor.data);
}

Variant variant_of(const Problem& problem, const Tiles& tiles) {
  const bool aligned_keys =
      fits_copy_engine(problem.k, tiles.keys) && fits_copy_engine(problem.v, tiles.keys);
  const Scaling plain = problem.scale > 0 ? Scaling::kPositive : Scaling::kAnySign;
  return {.dtype = problem.q.dtype,
          .head_dim = static_cast<int>(problem.head_dim()),
          .value_dim = static_cast<int>(problem.value_dim()),
          .aligned_queries = aligned_keys && fits_copy_engine(problem.q, kTileQueries),
          .aligned_keys = aligned_keys,
          .scaling = problem.softcap != 0 ? Scaling::kSoftcap : plain};
}

/// The most query tiles of one batch. Each run of ragged rows may end in a short one.
std::int64_t most_query_tiles(const Problem& problem) {
  const std::int64_t whole = ceil_div<std::int64_t>(problem.queries(), kTileQueries);
  return problem.ragged() ? std::min(problem.queries(), whole + problem.batch.count + 1) : whole;
}

std::int64_t count_sections(const Problem& problem, std::int64_t items, std::int64_t blocks) {
  const std::int64_t streams = problem.q.shape[0] * problem.kv_heads();
  const std::int64_t stream_bytes =
      problem.keys() * (problem.head_dim() + problem.value_dim()) * size_of(problem.k.dtype);
  const std::int64_t in_cache = kSectionBytes / std::max<std::int64_t>(stream_bytes, 1);
  const std::int64_t wanted = ceil_div(streams, std::max<std::int64_t>(in_cache, 1));
  return std::clamp<std::int64_t>(items / (kSectionItemsPerBlock * blocks), 1, wanted);
}

}  // namespace

Tiles plan_tiles(int head_dim, int value_dim) {
  const int parts = ceil_div(value_dim, kMaxWidth);
  Tiles tiles{.depth = round_up(head_dim, kDepthMultiple),
              .width = round_up(ceil_div(value_dim, parts), device::kSlabColumns),
              .keys = kMostKeys,
              .query_stages = 1,
              .key_stages = 2,
              .value_stages = 2};
  while (!fits(tiles) && tiles.keys > kFewestKeys) tiles.keys /= 2;
  if (!fits(tiles)) tiles.value_stages = 1;
  if (!fits(tiles)) tiles.key_stages = 1;

  // What room is left goes to deeper rings.
  for (int* stages : {&tiles.query_stages, &tiles.key_stages, &tiles.value_stages}) {
    ++*stages;
    if (!fits(tiles)) --*stages;
  }
  return tiles;
}

Tensor sliding_rows(const Tensor& tensor, int rows) {
  const std::int64_t stride = tensor.shape[1] > 1 ? tensor.strides[1] : device::kPieceColumns;
  Tensor view = with_unit_axis(tensor, 2);
  view.shape[1] += 1;
  view.shape[2] = rows;
  view.strides[1] = view.strides[2] = stride;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the array
  view.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.data) -
                                      rows * stride * size_of(tensor.dtype));
  return view;
}

Plan make_plan(const Problem& problem, const gpu::DeviceFacts& facts) {
  if (problem.q.dtype == DType::kFloat32) {
    fail<Unsupported>(kOperation, "q is float32, expected bfloat16 or float16 on the GPU");
  }
  Plan plan;
  const int value_dim = static_cast<int>(problem.value_dim());
  plan.tiles = plan_tiles(static_cast<int>(problem.head_dim()), value_dim);
  plan.variant = variant_of(problem, plan.tiles);
  plan.parts = ceil_div(value_dim, plan.tiles.width);
  plan.heads = problem.blocks.head_stride != 0 ? 1 : static_cast<int>(problem.group_heads());

  const std::int64_t query_tiles = problem.q.shape[0] * most_query_tiles(problem);
  if (query_tiles > kMaxItems / plan.parts / problem.heads()) {
    fail<Unsupported>(kOperation,
                      "q has {} tiles of {} queries and {} heads, expected at most {} tiles x "
                      "heads on the GPU",
                      query_tiles, kTileQueries, problem.heads(), kMaxItems / plan.parts);
  }
  const std::int64_t items = query_tiles * problem.heads() * plan.parts;
  plan.attend = {.blocks = std::min<std::int64_t>(items, facts.multiprocessors),
                 .shared_bytes = plan.tiles.shared_bytes(),
                 .starts_early = true};
  plan.schedule = {count_sections(problem, items, plan.attend.blocks), kScheduleSharedBytes};

  const std::size_t listed = query_tiles * (problem.heads() / plan.heads);
  const std::size_t runs = problem.ragged() ? problem.batch.count + kExtraRuns : 0;
  plan.tiles_at = kWorkspaceAlignment;
  plan.runs_at = plan.tiles_at + listed * sizeof(QueryTile);
  plan.workspace_bytes = plan.runs_at + plan.schedule.blocks * 2 * runs * sizeof(i32);
  return plan;
}

}  // namespace sparsetile::attn
