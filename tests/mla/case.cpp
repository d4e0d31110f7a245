#include "mla/case.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.h"
#include "core/tensor.h"

namespace sparsetile::test {
namespace {

constexpr std::int64_t kMaxNarrowHeads = 32;
constexpr std::int64_t kMaxHeads = 256;

DType integer_dtype(Random& random) { return random.pick({DType::kInt32, DType::kInt64}); }

void draw_shape(Case& spec, Random& random) {
  if (spec.group_heads <= kMaxNarrowHeads) {
    const std::int64_t most = round_up<std::int64_t>(spec.group_heads, 8);
    spec.group_heads = random.one_in(2) ? most : random.between(most - 7, most);
  } else {
    spec.group_heads = random.pick<std::int64_t>(
        {64, 128, random.between(33, 64), random.between(65, 128), random.between(129, kMaxHeads)});
  }
  spec.groups = std::min(random.pick<std::int64_t>({1, 1, 2, 3}), kMaxHeads / spec.group_heads);
  spec.batch = random.pick({1, 1, 2, 3});
  spec.queries = random.between(1, spec.batch * spec.groups > 2 ? 2 : 5);
  spec.picks = random.pick<std::int64_t>(
      {random.between(1, 64), random.between(63, 65), 128, random.between(65, 330)});
  spec.keys = random.pick({random.between(1, 40), spec.picks + 1, random.between(100, 700)});
  spec.omit_batch = !random.one_in(3);
  spec.omit_kv_groups = random.one_in(2);
  spec.omit_index_groups = random.one_in(2);
}

void draw_options(Case& spec, Random& random) {
  spec.index_dtype = integer_dtype(random);
  if (random.one_in(3)) spec.lengths_dtype = integer_dtype(random);
  if (random.one_in(3)) {
    spec.sink_dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  }
  if (random.one_in(2)) spec.scale = random.pick({0.0F, -0.05F, 0.02F, 0.1F, 3.0F});
  spec.causal = random.one_in(2);
  spec.offset = random.pick({Offset::kDefault, Offset::kDefault, Offset::kNumber, Offset::kNumber,
                             Offset::kTensor, Offset::kTensor, Offset::kExtremeNumber,
                             Offset::kExtremeTensor});
  if (spec.offset != Offset::kDefault) spec.kv_stride = random.pick({1, 1, 3, 4, 128});
  spec.max_logits = random.one_in(2);
  spec.batch_invariant = random.one_in(4);
  spec.lse_convention = random.one_in(3) ? LseConvention::kFlashMla : LseConvention::kStandard;
}

std::string_view name_or_none(std::optional<DType> dtype) {
  return dtype ? to_string(*dtype) : "none";
}

}  // namespace

std::string to_string(const Case& spec) {
  return fmt::format(
      "seed {}: {}, B {}, S {}, G {} of {} heads, D {}/{}, N {}, K {}, omits B {} G {}/{}\n"
      "pattern {}, scores {}, indices {}, lengths {}, sink {}, scale {}, causal {}, offset kind "
      "{}, kv_stride {}, max_logits {}, batch_invariant {}, lse_convention {}\n"
      "q {}, kv {}, indices {}, options {}, out {}, lse {}",
      spec.seed, to_string(spec.dtype), spec.batch, spec.queries, spec.groups, spec.group_heads,
      spec.head_dim, spec.value_dim, spec.keys, spec.picks, spec.omit_batch, spec.omit_kv_groups,
      spec.omit_index_groups, static_cast<int>(spec.pattern), static_cast<int>(spec.scores),
      to_string(spec.index_dtype), name_or_none(spec.lengths_dtype), name_or_none(spec.sink_dtype),
      spec.scale ? fmt::to_string(*spec.scale) : "default", spec.causal,
      static_cast<int>(spec.offset), spec.kv_stride, spec.max_logits, spec.batch_invariant,
      static_cast<int>(spec.lse_convention), to_string(spec.q_layout), to_string(spec.kv_layout),
      to_string(spec.indices_layout), to_string(spec.options_layout), to_string(spec.out_layout),
      to_string(spec.lse_layout));
}

Case plain_case(const mla::Variant& variant) {
  return {.dtype = variant.dtype,
          .group_heads = variant.group_heads,
          .head_dim = variant.head_dim,
          .value_dim = variant.value_dim,
          .kv_layout = variant.aligned_keys ? Layout::kContiguous : Layout::kMisaligned};
}

Case random_case(const mla::Variant& variant, std::uint64_t seed) {
  Case spec = plain_case(variant);
  spec.seed = seed;
  Random random(~seed);
  draw_shape(spec, random);
  draw_options(spec, random);
  spec.pattern = random.pick({Picks::kDistinct, Picks::kAbsent, Picks::kAbsent, Picks::kRepeats,
                              Picks::kSomeEmpty, Picks::kGaps, Picks::kOverlapping});
  spec.spare_first_row = !random.one_in(3);
  spec.q_layout = input_layout(random);
  spec.kv_layout = variant.aligned_keys ? aligned_layout(random) : unaligned_layout(random);
  spec.indices_layout = input_layout(random);
  spec.options_layout = input_layout(random);
  spec.out_layout = result_layout(random);
  spec.lse_layout = result_layout(random);
  return spec;
}

std::int64_t tile_queries(const Case& spec) {
  return std::clamp<std::int64_t>(64 / spec.group_heads, 1, 16);
}

}  // namespace sparsetile::test
