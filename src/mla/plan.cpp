#include "mla/plan.h"

#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "mla/gpu_source.h"
#include "mla/kernels/storage.h"

namespace sparsetile::mla {
namespace {

constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
constexpr std::int64_t kMaxShortRows = std::int64_t{1} << 15;
constexpr std::size_t kWorkspaceAlignment = 256;

// What splitting costs, in tiles of keys: joining the parts, and a span that holds two items.
constexpr int kNarrowJoinCost = 3;
constexpr int kWideJoinCost = 5;
constexpr int kStraddleCost = 2;
/// With more tiles of 16 heads for each block, wide ones are faster.
constexpr std::int64_t kTinyBlockTiles = 4;
/// With more rounds of whole items than this, the last one's idle blocks matter little.
constexpr int kMaxSplitRounds = 8;

void check_source_limits(std::string_view operation, const Source& source) {
  const pages::Layout* pages = source.pages();
  const std::int64_t rows = pages == nullptr
                                ? source.rows()
                                : std::max({source.rows(), pages->slots(), pages->page_size});
  if (rows > kMaxInt32) {
    fail<Unsupported>(operation,
                      "kv has {} rows, slots or positions, expected at most {} on the GPU", rows,
                      kMaxInt32);
  }
}

void check_limits(const Problem& problem) {
  const std::string_view operation = problem.operation;
  if (problem.q.dtype == DType::kFloat32) {
    fail<Unsupported>(operation, "q is float32, expected bfloat16 or float16 on the GPU");
  }
  const auto check_size = [&](std::string_view name, std::int64_t size, int most) {
    if (size < kGpuDimMultiple || size > most || size % kGpuDimMultiple != 0) {
      fail<Unsupported>(operation, "{} is {}, expected a multiple of {} up to {} on the GPU", name,
                        size, kGpuDimMultiple, most);
    }
  };
  check_size("the head size", problem.head_dim(), kMaxGpuHeadDim);
  check_size("value_dim", problem.value_dim(), kMaxGpuValueDim);
  check_source_limits(operation, problem.source);
  if (problem.extra) check_source_limits(operation, *problem.extra);
  if (problem.batch() > kMaxRows / problem.heads() / problem.queries()) {
    fail<Unsupported>(operation, "q has shape {}, expected at most {} queries x heads on the GPU",
                      to_string(problem.q.shape), kMaxRows);
  }
  if (problem.sequences() > kMaxRows) {
    fail<Unsupported>(operation, "there are {} sequences, expected at most {} on the GPU",
                      problem.sequences(), kMaxRows);
  }
}

Variant variant_of(const Problem& problem) {
  const Source& extra = problem.extra ? *problem.extra : problem.source;
  return {.dtype = problem.q.dtype,
          .head_dim = static_cast<int>(problem.head_dim()),
          .value_dim = static_cast<int>(problem.value_dim()),
          .group_heads = static_cast<int>(problem.group_heads()),
          .aligned_keys = keys_of(problem.source).grid.unit != 0 && keys_of(extra).grid.unit != 0,
          .format = problem.source.format(),
          .extra_format = extra.format()};
}

class PlanMaker {
 public:
  /// Unions and partial sums are held to `most_bytes`.
  PlanMaker(const Problem& problem, const gpu::DeviceFacts& facts, std::size_t most_bytes)
      : problem_(problem),
        facts_(facts),
        most_bytes_(most_bytes),
        dense_(!problem.source.indices) {}

  Plan make() {
    plan_.variant = variant_of(problem_);
    if (is_tiny()) plan_.variant.group_heads = kMmaRows;
    plan_.q_at = plan_staging(problem_.q);
    plan_.out_at = plan_staging(problem_.out);
    const int heads = plan_.variant.group_heads;
    const int neighbours = tile_neighbours();
    if (narrow_heads(heads) == 0) {
      plan_.pass = make_pass(true, 1, wide_rows(facts_));
    } else if (dense_ && neighbours > 1 && !problem_.q_starts) {
      plan_.pass = make_pass(true, neighbours, heads);
    } else {
      plan_.pass = make_pass(false, 1, narrow_heads(heads));
      if (!dense_ && neighbours > 1) plan_sharing(make_pass(true, neighbours, heads));
    }
    if (!plan_.sharing && !problem_.batch_invariant) plan_splitting();
    if (!plan_.sharing && !plan_.splitting && plan_.pass.tiling.items > plan_.pass.grid.blocks) {
      plan_.pass.counters_at = reserve(1, sizeof(WorkCounters));
    }
    return plan_;
  }

 private:
  std::size_t reserve(std::int64_t count, std::size_t element_bytes) {
    const std::size_t offset = round_up(plan_.workspace_bytes, kWorkspaceAlignment);
    plan_.workspace_bytes = offset + static_cast<std::size_t>(count) * element_bytes;
    return offset;
  }

  /// How many things of this size the workspace has room for.
  std::int64_t room_for(std::int64_t bytes) const {
    return static_cast<std::int64_t>(
        std::min<std::size_t>((most_bytes_ - plan_.workspace_bytes) / bytes, kMaxInt32));
  }

  /// Whether a few queries with many heads are split sooner in tiles of 16 heads. Their blocks then
  /// leave fewer parts to join.
  bool is_tiny() const {
    if (narrow_heads(plan_.variant.group_heads) != 0 || problem_.batch_invariant ||
        list_tiles() <= kWideJoinCost) {
      return false;
    }
    const std::int64_t items = problem_.batch() * problem_.queries() * problem_.groups() *
                               ceil_div<std::int64_t>(problem_.group_heads(), kMmaRows);
    return items * list_tiles() <= kTinyBlockTiles * facts_.multiprocessors;
  }

  int list_tiles() const {
    const int extra = problem_.extra ? tiles_of(static_cast<int>(problem_.extra->picks())) : 0;
    return tiles_of(static_cast<int>(problem_.source.picks())) + extra;
  }

  /// How many queries may take their keys from one gather.
  int tile_neighbours() const {
    if (problem_.batch_invariant || problem_.extra) return 1;
    return static_cast<int>(std::min<std::int64_t>(
        {wide_rows(facts_) / problem_.group_heads(), kMaxTileQueries, problem_.queries()}));
  }

  Pass make_pass(bool wide, int tile_queries, int tile_heads) const {
    Tiling tiling{};
    tiling.groups = static_cast<int>(problem_.groups());
    tiling.queries = static_cast<int>(problem_.queries());
    tiling.group_heads = static_cast<int>(problem_.group_heads());
    tiling.tile_queries = tile_queries;
    tiling.tile_heads = tile_heads;
    tiling.query_tiles = ceil_div(tiling.queries, tile_queries);
    tiling.head_blocks = ceil_div(tiling.group_heads, tile_heads);
    tiling.units = static_cast<int>(problem_.batch()) * tiling.groups * tiling.query_tiles;
    tiling.items = tiling.units * tiling.head_blocks;
    tiling.by_groups = device::Divisor::of(tiling.groups);
    tiling.by_tile_heads = device::Divisor::of(tile_heads);
    tiling.by_query_tiles = device::Divisor::of(tiling.query_tiles);
    tiling.by_head_blocks = device::Divisor::of(tiling.head_blocks);
    const int rows = wide ? wide_rows(facts_) : tile_heads;
    const bool portable = is_portable(plan_.variant, rows, facts_);
    const int bytes =
        portable ? portable_storage(rows, plan_.variant.head_dim, facts_.shared_bytes).bytes()
                 : (wide ? wide_storage() : narrow_storage(rows)).bytes();
    return {wide, portable, tiling, {std::min(tiling.items, facts_.multiprocessors), bytes}};
  }

  void plan_sharing(const Pass& pass) {
    const std::int64_t items = pass.tiling.items;
    const std::int64_t rows = problem_.source.rows();
    const int queries = pass.tiling.tile_queries;
    // Smaller tiles have more unions, which then need shorter entries to fit.
    const bool short_rows = !facts_.is_hopper() && rows <= kMaxShortRows;
    const int row_bytes = short_rows ? 2 : 4;
    const std::int64_t largest = std::min<std::int64_t>(
        rows, largest_paying_union(queries * problem_.source.picks(), facts_.is_hopper()));
    const std::int64_t capacity =
        kTileKeys * std::min(ceil_div<std::int64_t>(largest, kTileKeys),
                             room_for(items * kTileKeys / 8 * (8 * row_bytes + queries)));
    const UnionStorage storage{rows, queries, capacity};
    // Too few tiles would leave multiprocessors idle that single queries can fill.
    if (capacity == 0 || items < facts_.multiprocessors || storage.bytes() > facts_.shared_bytes)
      return;

    Sharing sharing{.pass = pass, .short_rows = short_rows};
    sharing.capacity = static_cast<int>(capacity);
    sharing.union_shared_bytes = static_cast<int>(storage.bytes());
    sharing.sizes_at = reserve(items, sizeof(i32));
    sharing.rows_at = reserve(items * capacity, row_bytes);
    sharing.masks_at = reserve(items * storage.mask_words(), sizeof(u32));
    for (Pass* listed : {&sharing.pass, &plan_.pass}) {
      listed->counters_at = reserve(1, sizeof(WorkCounters));
      listed->list_at = reserve(listed->tiling.items, sizeof(i32));
      listed->grid.starts_early = true;
    }
    plan_.sharing = sharing;
  }

  /// For lists of one length: the teams and the unit's cost, or no teams if splitting gains
  /// nothing.
  Splitting split_evenly(int units, int tiles, int most_teams, int join_cost) const {
    const int length = ceil_div(units * tiles, most_teams);
    if (ceil_div(units, most_teams) * tiles <= length + join_cost) return {};
    if (const int most_parts = most_teams / units; most_parts > 1) {
      const int part_tiles = ceil_div(tiles, most_parts);
      const int parts = ceil_div(tiles, part_tiles);
      if (part_tiles <= length + kStraddleCost)
        return {.teams = units * parts, .unit_cost = parts, .length = 1};
    }
    return {.teams = ceil_div(units * tiles, length), .unit_cost = tiles, .length = length};
  }

  void plan_splitting() {
    Pass& pass = plan_.pass;
    const int units = pass.tiling.units;
    const int most_teams = facts_.multiprocessors / pass.tiling.head_blocks;
    const int join_cost = pass.wide && !pass.portable ? kWideJoinCost : kNarrowJoinCost;
    const int tiles = list_tiles();
    if (most_teams < 2 || tiles <= join_cost || units >= kScheduleThreads ||
        units > kMaxSplitRounds * most_teams || std::int64_t{units} * tiles > kMaxRows) {
      return;
    }
    const std::int64_t row_groups =
        std::int64_t{pass.tiling.head_blocks} * pass.tiling.row_groups();
    const std::int64_t team_rows = 2 * row_groups * 8;
    const std::int64_t room =
        room_for(team_rows * (problem_.value_dim() * 4 + std::int64_t{sizeof(PartialSoftmax)}));
    Splitting splitting;
    if (dense_) {
      splitting.teams =
          static_cast<int>(std::min<std::int64_t>({most_teams, units * tiles / 2, room}));
      if (splitting.teams < std::clamp(units, 2, most_teams)) return;
      splitting.starts_at = reserve(units + 2, sizeof(i32));
      splitting.owners_at = reserve(splitting.teams, sizeof(i32));
      pass.grid.starts_early = true;
    } else {
      splitting = split_evenly(units, tiles, most_teams, join_cost);
      if (splitting.teams == 0 || splitting.teams > room) return;
    }
    const std::int64_t partial_rows = team_rows * splitting.teams;
    splitting.sums_at = reserve(partial_rows * problem_.value_dim(), sizeof(float));
    splitting.softmax_at = reserve(partial_rows, sizeof(PartialSoftmax));
    splitting.join_cost = join_cost;
    while (splitting.join_shape + 1 < kJoinShapeCount &&
           splitting.teams > units * kJoinShapes[splitting.join_shape].parts) {
      ++splitting.join_shape;
    }
    const JoinShape join = kJoinShapes[splitting.join_shape];
    splitting.join_blocks =
        std::min(units, splitting.teams - 1) * row_groups * join.blocks(plan_.variant.value_dim);
    pass.grid.blocks = std::int64_t{splitting.teams} * pass.tiling.head_blocks;
    plan_.splitting = splitting;
  }

  std::optional<std::size_t> plan_staging(const Tensor& tensor) {
    if (gpu::fits_tensor_map(split_heads(tensor, problem_.groups()))) return std::nullopt;
    return reserve(element_count(tensor.shape), size_of(tensor.dtype));
  }

  const Problem& problem_;
  const gpu::DeviceFacts& facts_;
  std::size_t most_bytes_;
  bool dense_;
  Plan plan_;
};

}  // namespace

int narrow_heads(int group_heads) {
  return group_heads <= NarrowScratch::kMaxHeads ? round_up(group_heads, 8) : 0;
}

int wide_rows(const gpu::DeviceFacts& facts) {
  return facts.is_hopper() ? kWideRows : kPortableWideRows;
}

bool is_portable(const Variant& variant, int rows, const gpu::DeviceFacts& facts) {
  return !facts.is_hopper() || (variant.widens() && rows <= kMmaRows);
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
  std::size_t most_bytes = std::numeric_limits<std::size_t>::max();
  if (!facts.is_hopper()) {
    // The portable kernel's smaller items could use more scratch, but would gain little by it.
    const gpu::DeviceFacts hopper{gpu::kHopper, facts.multiprocessors,
                                  gpu::shared_bytes_of(gpu::kHopper)};
    most_bytes = PlanMaker(problem, hopper, most_bytes).make().workspace_bytes;
  }
  return PlanMaker(problem, facts, most_bytes).make();
}

}  // namespace sparsetile::mla
