#include "attention/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "core/errors.h"
#include "core/tensor.h"
#include "gpu/tensor_map.h"
#include "gpu/view.h"
#include "mask/kernels/range.h"
#include "mask/program.h"

namespace sparsetile::attn {
namespace {

constexpr std::string_view kOperation = "attention";
constexpr std::int64_t kMaxItems = std::int64_t{1} << 30;

/// The keys and values that are in use together should stay in L2.
constexpr std::int64_t kSectionBytes = std::int64_t{16} << 20;
/// Sorting evens out the blocks' work only if each draws several items of a section.
constexpr std::int64_t kSectionItemsPerBlock = 4;

/// Keys that are read once need not displace what L2 holds. But so marked they come 4% more
/// slowly, which only a short call makes up for.
constexpr std::int64_t kPassingBytes = std::int64_t{192} << 20;
/// About what memory delivers while the scheduler runs.
constexpr std::int64_t kHeadStartBytes = std::int64_t{8} << 20;

/// The copy engine is slower than cp.async with fewer rows in a box.
constexpr int kFewestBoxKeys = 8;
/// The most that the scheduler's runs take of shared memory.
constexpr std::int64_t kSharedRunBytes = 32 << 10;

/// Tiles of one length leave few blocks idle if each draws this many, and then none is split.
constexpr std::int64_t kEnoughItemsPerBlock = 4;
constexpr std::int64_t kPartialBytes = std::int64_t{32} << 20;
constexpr std::int64_t kJoinBlocksPerMultiprocessor = 2;

/// Heads that the mask tells apart share no tile. Under any lists, no strip of rows may cross from
/// one row of blocks into the next.
Packing plan_packing(const Problem& problem, int rows) {
  const bool apart = problem.blocks.head_stride != 0 ||
                     (problem.mask != nullptr && problem.mask->program().reads(mask::kHead));
  const std::int64_t group = apart ? 1 : problem.group_heads();
  int heads = static_cast<int>(std::clamp<std::int64_t>(group, 1, rows));
  while (group % heads != 0) --heads;
  const unsigned queries = rows / heads;
  return Packing::of(heads,
                     static_cast<int>(problem.has_blocks() ? std::bit_floor(queries) : queries));
}

int plan_box_keys(const Problem& problem, const Tiles& tiles) {
  if (!problem.paged() || problem.keys() <= problem.page_size()) return tiles.keys;
  return static_cast<int>(std::gcd<std::int64_t>(problem.page_size(), tiles.keys));
}

/// All but the loaders, which depend on the tiles.
Variant variant_of(const Problem& problem, const gpu::DeviceFacts& facts) {
  const Scaling plain = problem.scale > 0 ? Scaling::kPositive : Scaling::kAnySign;
  return {.dtype = problem.q.dtype,
          .head_dim = static_cast<int>(problem.head_dim()),
          .value_dim = static_cast<int>(problem.value_dim()),
          .scaling = problem.softcap != 0 ? Scaling::kSoftcap : plain,
          .e4m3 = problem.k.dtype == DType::kFloat8E4M3,
          .rotated = problem.rotation.has_value(),
          .architecture = facts.architecture,
          .shared_bytes = facts.shared_bytes};
}

void choose_loaders(const Problem& problem, Plan& plan) {
  Variant& variant = plan.variant;
  variant.aligned_keys = variant.architecture == gpu::kHopper && plan.box_keys >= kFewestBoxKeys &&
                         sliding_rows(problem.k, plan.box_keys) &&
                         sliding_rows(problem.v, plan.box_keys);
  variant.aligned_queries = variant.aligned_keys && sliding_rows(problem.q, kMostTileRows);
}

std::int64_t count_streams(const Problem& problem) {
  return problem.q.shape[0] * problem.kv_heads();
}

/// The most tiles of one stream. Each run of ragged rows may end in a short one.
std::int64_t most_stream_tiles(const Problem& problem, const Plan& plan) {
  const auto most = [&](const Packing& packing) {
    const std::int64_t short_tiles = problem.ragged() ? problem.batch.count + 1 : 0;
    const std::int64_t queries = std::min(problem.queries() * packing.queries,
                                          problem.queries() + short_tiles * packing.queries);
    return ceil_div<std::int64_t>(queries, packing.queries) *
           (problem.group_heads() / packing.heads);
  };
  return std::min(most(plan.single), most(plan.packed));
}

/// The items that the call would have if every tile were full.
std::int64_t full_items(const Problem& problem, const Plan& plan) {
  return problem.q.shape[0] * problem.queries() * problem.heads() / kMostTileRows * plan.parts;
}

std::int64_t count_sections(const Problem& problem, const Plan& plan, std::int64_t blocks) {
  std::int64_t keys = problem.keys();
  if (problem.paged() && problem.ragged()) {
    keys = std::min(keys * problem.batch.count, problem.pages() * problem.page_size());
  }
  const std::int64_t stream_bytes =
      keys * (problem.head_dim() + problem.value_dim()) * size_of(problem.k.dtype);
  const std::int64_t in_cache = kSectionBytes / std::max<std::int64_t>(stream_bytes, 1);
  const std::int64_t wanted = ceil_div(count_streams(problem), std::max<std::int64_t>(in_cache, 1));
  return std::clamp<std::int64_t>(full_items(problem, plan) / (kSectionItemsPerBlock * blocks), 1,
                                  wanted);
}

/// The most splits that a tile's keys could make.
std::int64_t most_splits(const Problem& problem, const Plan& plan) {
  const std::int64_t keys = problem.window == 0
                                ? problem.keys()
                                : std::min(problem.keys(), problem.window + kMostTileRows);
  // The portable kernel's shorter steps must not cost more scratch than Hopper's.
  const int step_keys = plan.variant.architecture == gpu::kHopper ? plan.tiles.keys : kMostStepKeys;
  return ceil_div<std::int64_t>(keys, step_keys) / kLeastSplitSteps;
}

int most_tile_rows(const Problem& problem, const Plan& plan) {
  return static_cast<int>(
      std::min<std::int64_t>(problem.queries() * plan.packed.heads, kMostTileRows));
}

/// Room for as many splits as the scheduler may make, whatever the lengths turn out to be.
Partials plan_partials(const Problem& problem, const Plan& plan, std::int64_t tiles,
                       std::int64_t multiprocessors) {
  const bool even = !problem.ragged() && !problem.batch.kv_lengths;
  if (problem.batch_invariant || most_splits(problem, plan) < 2 ||
      (even && tiles * plan.parts >= kEnoughItemsPerBlock * multiprocessors)) {
    return {};
  }
  const std::int64_t sections = plan.schedule.blocks;
  const std::int64_t splits = std::min(kMostSplitRounds * multiprocessors / plan.parts,
                                       tiles * most_splits(problem, plan)) /
                              sections;
  if (splits < 2) return {};
  const std::int64_t tile_rows = most_tile_rows(problem, plan);
  const std::int64_t columns = std::int64_t{plan.parts} * plan.tiles.width;
  Partials partials{};
  partials.splits = static_cast<i32>(splits);
  partials.rows = static_cast<i32>(std::min(
      splits * tile_rows, kPartialBytes / (sections * columns * std::int64_t{sizeof(float)})));
  partials.columns = static_cast<i32>(columns);
  return partials;
}

/// One round may leave a block idle for each tile that could be split, so it takes several blocks a
/// tile. Fewer keep memory busy than the tensor cores, and in a short call the scheduler would make
/// one round too.
std::int64_t round_blocks_a_tile(const Problem& problem, const Plan& plan, std::int64_t blocks) {
  if (plan.partials.splits == 0) return 1;
  const Variant& variant = plan.variant;
  const int rows = most_tile_rows(problem, plan);
  const bool waits_for_memory =
      rows <= device::kSlabRows && variant.aligned_keys && !variant.e4m3 && !variant.rotated;
  if (!waits_for_memory) return 8;
  const std::int64_t steps = plan.plane_tiles * most_splits(problem, plan) * kLeastSplitSteps;
  return steps < 2 * worthwhile_steps<std::int64_t>(rows) * blocks ? 2 : 4;
}

/// Does without the scheduler, if the tiles are few enough.
void plan_one_round(const Problem& problem, Plan& plan, std::int64_t multiprocessors) {
  const std::int64_t blocks = multiprocessors / plan.parts;
  const std::int64_t tiles = plan.plane_tiles;
  if (plan.schedule.blocks != 1 || std::max(tiles, problem.batch.count) > kProducerThreads ||
      tiles * round_blocks_a_tile(problem, plan, blocks) > blocks) {
    return;
  }
  const Partials& partials = plan.partials;
  const int rows = most_tile_rows(problem, plan);
  const std::int64_t jobs =
      partials.splits == 0
          ? tiles
          : std::min<std::int64_t>({blocks, partials.splits, partials.rows / rows});
  if (jobs < tiles) return;
  plan.one_round = {static_cast<i32>(jobs), rows};
  plan.attend.blocks = jobs * plan.parts;
  // It reads the lengths at once.
  plan.attend.starts_early = false;
  // Few blocks are all in place before the last split ends.
  const std::int64_t warps = tiles * rows * ceil_div(partials.columns, kJoinColumns);
  const std::int64_t filled = ceil_div<std::int64_t>(warps, kJoinWarps);
  plan.join.blocks =
      std::min(plan.join.blocks, std::max(filled, std::min(warps, multiprocessors / 2)));
}

void plan_cache(const Problem& problem, Plan& plan, std::int64_t multiprocessors) {
  const std::int64_t key_bytes =
      (problem.head_dim() + problem.value_dim()) * size_of(problem.k.dtype);
  if (plan.parts == 1) {
    plan.passing_steps = static_cast<float>(kPassingBytes) /
                         static_cast<float>(key_bytes * plan.tiles.keys * plan.schedule.blocks);
  }
  const bool decodes = problem.q.shape[0] * problem.queries() * problem.group_heads() <=
                       kMostTileRows * problem.batch.count;
  if (problem.paged() && decodes && problem.window == 0 && plan.variant.aligned_keys) {
    // Keys that the blocks' first items do not read would leave L2 before their turn.
    const std::int64_t sequences =
        std::min(problem.batch.count,
                 std::max<std::int64_t>(multiprocessors / plan.parts / problem.kv_heads(), 1));
    plan.head_start_sequences = static_cast<int>(sequences);
    plan.head_start_keys = static_cast<int>(
        std::min(problem.keys(), kHeadStartBytes / (sequences * problem.kv_heads() * key_bytes)));
  }
}

void lay_out_workspace(const Problem& problem, Plan& plan) {
  std::size_t end = 0;
  const auto take = [&](std::int64_t count, std::size_t bytes) {
    const std::size_t at = end;
    end += round_up(count * bytes, alignof(QueryTile));
    return at;
  };
  const std::int64_t sections = plan.schedule.blocks;
  const std::int64_t partial_rows = sections * plan.partials.rows;
  take(1, sizeof(u32));
  plan.sections_at = take(sections, sizeof(Work::Section));
  plan.jobs_at = take(sections * plan.capacity, sizeof(Job));
  plan.tiles_at = take(plan.plane_tiles, sizeof(QueryTile));
  plan.joins_at = take(sections * (plan.partials.splits / 2), sizeof(Job));
  plan.partial_sums_at = take(partial_rows * plan.partials.columns, sizeof(float));
  plan.partial_softmax_at = take(partial_rows, sizeof(PartialSoftmax));
  const std::int64_t run_bytes =
      problem.ragged() ? 2 * (problem.batch.count + kExtraRuns) * std::int64_t{sizeof(i32)} : 0;
  if (run_bytes <= kSharedRunBytes) {
    plan.schedule.shared_bytes += static_cast<int>(run_bytes);
  } else {
    plan.runs_at = take(sections, run_bytes);
  }
  plan.workspace_bytes = end;
}

}  // namespace

int unit_of(const Tensor& tensor) {
  const device::View<4> view = gpu::make_view<4>(tensor);
  if (view.strides[3] != 1) return 0;
  const i64 elements = tensor.shape[3] | view.strides[0] | view.strides[1] | view.strides[2];
  const std::uintptr_t bytes =
      elements * size_of(tensor.dtype) | reinterpret_cast<std::uintptr_t>(tensor.data);
  for (const int unit : {16, 8, 4}) {
    if (bytes % unit == 0) return unit;
  }
  return 0;
}

std::optional<SlidingRows> sliding_rows(const Tensor& tensor, int rows) {
  if (!gpu::fits_tensor_map(tensor)) return std::nullopt;
  const std::int64_t batches = tensor.shape[0];
  const std::int64_t length = tensor.shape[1];
  const std::int64_t batch_stride = batches > 1 ? tensor.strides[0] : 0;
  const std::int64_t row_stride = length > 1 ? tensor.strides[1] : 0;
  const std::int64_t unit = std::max<std::int64_t>(std::gcd(batch_stride, row_stride), 1);
  const std::int64_t batch = batch_stride / unit;
  const std::int64_t row = row_stride / unit;
  if ((batches - 1) * batch + length * row >= mask::kLargest32) return std::nullopt;
  const std::int64_t box = std::min<std::int64_t>(rows, length);
  const std::int64_t places = (batches - 1) * batch + (length - box) * row + 1;
  return SlidingRows{{tensor.data,
                      tensor.dtype,
                      {1, places, box, tensor.shape[2], tensor.shape[3]},
                      {0, unit, row_stride, tensor.strides[2], tensor.strides[3]},
                      tensor.device},
                     {static_cast<i32>(batch), static_cast<i32>(row)}};
}

Plan make_plan(const Problem& problem, const gpu::DeviceFacts& facts) {
  if (problem.q.dtype == DType::kFloat32) {
    fail<Unsupported>(kOperation, "q is float32, expected bfloat16 or float16 on the GPU");
  }
  if (problem.paged() && problem.pages() > mask::kLargest32) {
    fail<Unsupported>(kOperation, "k has {} pages, expected at most {} on the GPU", problem.pages(),
                      mask::kLargest32);
  }
  Plan plan;
  const int value_dim = static_cast<int>(problem.value_dim());
  plan.variant = variant_of(problem, facts);
  plan.tiles = plan_tiles(plan.variant);
  plan.single = Packing::of(1, kMostTileRows);
  plan.packed = plan_packing(problem, kMostTileRows);
  plan.box_keys = plan_box_keys(problem, plan.tiles);
  choose_loaders(problem, plan);
  plan.parts = ceil_div(value_dim, plan.tiles.width);

  const std::int64_t streams = count_streams(problem);
  const std::int64_t stream_tiles = most_stream_tiles(problem, plan);
  if (stream_tiles > kMaxItems / plan.parts / streams) {
    fail<Unsupported>(kOperation,
                      "q has {} tiles of {} rows for each of {} key heads in its batches, expected "
                      "at most {} in all on the GPU",
                      stream_tiles, kMostTileRows, streams, kMaxItems / plan.parts);
  }
  const std::int64_t sections = count_sections(problem, plan, facts.multiprocessors);
  plan.plane_tiles = streams * stream_tiles;
  plan.schedule = {sections, kScheduleSharedBytes};
  plan.partials = plan_partials(problem, plan, streams * stream_tiles, facts.multiprocessors);
  plan.capacity =
      static_cast<int>(ceil_div(streams, sections) * stream_tiles + plan.partials.splits);
  plan.attend = {.blocks = std::min<std::int64_t>(sections * plan.capacity * plan.parts,
                                                  facts.multiprocessors),
                 .shared_bytes = plan.tiles.shared_bytes(),
                 .starts_early = true};
  if (plan.partials.splits != 0) {
    plan.join = {.blocks = round_up(kJoinBlocksPerMultiprocessor * facts.multiprocessors, sections),
                 .starts_early = true};
  }
  plan_one_round(problem, plan, facts.multiprocessors);
  plan_cache(problem, plan, facts.multiprocessors);
  lay_out_workspace(problem, plan);
  return plan;
}

}  // namespace sparsetile::attn
