#include "attention/case.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/tensor.h"

namespace sparsetile::test::attn {
namespace {

/// Often at a tile's edge.
std::int64_t random_length(Random& random, std::int64_t most) {
  if (random.one_in(3)) return random.between(1, 20);
  return random.one_in(3) ? 64 * random.between(1, most / 64) + random.between(-1, 1)
                          : random.between(1, most);
}

void add_sequences(Case& spec, Random& random) {
  spec.ragged = random.one_in(2);
  spec.queries.resize(random.between(1, spec.ragged ? 5 : 3));
  spec.keys.resize(spec.queries.size());
  const bool equal_keys = !spec.ragged && random.one_in(2);
  for (std::int64_t b = 0; b < spec.batch(); ++b) {
    const bool may_be_empty = b > 0;
    spec.queries[b] = may_be_empty && random.one_in(6) ? 0 : random_length(random, 280);
    spec.keys[b] = may_be_empty && random.one_in(6) ? 0 : random_length(random, 520);
    if (!spec.ragged) spec.queries[b] = spec.queries[0];
    if (equal_keys) spec.keys[b] = spec.keys[0];
  }
  if (!equal_keys && random.one_in(2)) spec.padding = random.between(1, 140);
  spec.wild = random.one_in(5);
}

void add_masks(Case& spec, Random& random) {
  spec.causal = random.one_in(3);
  if (random.one_in(4)) spec.window = random.pick<std::int64_t>({1, 7, 64, 129, 300, INT64_MAX});
  spec.offset = random.pick({Offset::kDefault, Offset::kDefault, Offset::kNumber, Offset::kTensor});
  spec.masking = spec.key.mask_function
                     ? random.pick({Masking::kFunction, Masking::kBuilt, Masking::kBlocks})
                     : random.pick({Masking::kNone, Masking::kNone, Masking::kBlocks});
  const auto side = [&] { return std::int64_t{16} << random.between(0, 4); };
  if (!random.one_in(3)) spec.block = {side(), side()};
  spec.visited_eighths = static_cast<int>(random.between(1, 7));
}

void add_pages(Case& spec, Random& random) {
  spec.page_size = random.pick<std::int64_t>({1, 3, 8, 16, 16, 16, 24, 32, 64, 100, 128, 256, 777});
  spec.head_major = random.one_in(3);
  spec.holes = random.one_in(3);
  if (random.one_in(3)) {  // A decode step, or nearly one.
    for (std::int64_t& queries : spec.queries) queries %= 5;
    spec.queries[0] = std::max<std::int64_t>(spec.queries[0], 1);
    if (!spec.ragged) std::ranges::fill(spec.queries, std::int64_t{spec.queries[0]});
  }
}

std::string describe_pages(const Case& spec) {
  if (!spec.key.paged()) return "";
  return fmt::format(", {} pages of {}, e4m3 {}, holes {}, rotated {}",
                     spec.head_major ? "head-major" : "token-major", spec.page_size,
                     spec.key.storage == Storage::kE4m3Pages, spec.holes, spec.key.rotated);
}

}  // namespace

Key random_key(std::uint64_t seed, bool may_be_float32) {
  Random random(seed);
  const auto size = [&] { return random.between(1, random.pick({8, 130, 576})); };
  const DType narrow = random.pick({DType::kBFloat16, DType::kFloat16});
  return {may_be_float32 && random.one_in(2) ? DType::kFloat32 : narrow,
          size(),
          size(),
          random.one_in(2),
          random.one_in(3),
          random.one_in(3),
          random.one_in(3)};
}

Case random_case(const Key& key, std::uint64_t seed) {
  Random random(seed * 1009 + key.head_dim);
  Case spec{.seed = seed, .key = key};
  add_sequences(spec, random);
  add_masks(spec, random);
  spec.kv_heads = random.between(1, 2);
  spec.group_heads = random.pick<std::int64_t>({1, 1, 2, 3, 4});
  if (random.one_in(3)) spec.scale = random.pick({0.02F, 0.3F});
  spec.sink = random.one_in(3);
  spec.batch_invariant = random.one_in(4);
  for (Layout& layout : spec.qkv_layouts) {
    layout = key.aligned ? random.pick({Layout::kContiguous, Layout::kPadded, Layout::kTransposed})
                         : unaligned_layout(random);
  }
  spec.out_layout = result_layout(random);
  spec.options_layout = result_layout(random);
  if (key.paged()) add_pages(spec, random);
  return spec;
}

Case plain_case(const Key& key, std::int64_t queries, std::int64_t keys) {
  return {.key = key,
          .queries = {queries},
          .keys = {keys},
          .masking = key.mask_function ? Masking::kFunction : Masking::kNone};
}

std::string to_string(const Case& spec) {
  constexpr std::array kMaskings{"no mask", "a function", "a built mask", "given blocks"};
  constexpr std::array kOffsets{"default", "a number", "a tensor"};
  const Key& key = spec.key;
  return fmt::format(
      "seed {}: {} {}, D {}/{}, queries {}, keys {}, padding {}, wild {}, heads {} x {}, causal "
      "{}, "
      "window {}, scale {}, softcap {}, sink {}, offset {}, {} of {} x {}, mask function {}, score "
      "function {}, batch_invariant {}, layouts {} / {} / {} -> {}{}",
      spec.seed, spec.ragged ? "ragged" : "dense", sparsetile::to_string(key.dtype), key.head_dim,
      key.value_dim, spec.queries, spec.keys, spec.padding, spec.wild, spec.kv_heads,
      spec.group_heads, spec.causal, spec.window.value_or(0), spec.scale.value_or(0), key.softcap,
      spec.sink, kOffsets.at(static_cast<int>(spec.offset)),
      kMaskings.at(static_cast<int>(spec.masking)), spec.block.rows, spec.block.columns,
      key.mask_function, key.score_function, spec.batch_invariant,
      test::to_string(spec.qkv_layouts[0]), test::to_string(spec.qkv_layouts[1]),
      test::to_string(spec.qkv_layouts[2]), test::to_string(spec.out_layout), describe_pages(spec));
}

}  // namespace sparsetile::test::attn
