#include <fmt/ranges.h>

#include "mla/paged_call.h"

namespace sparsetile::test {
namespace {

std::string to_string(const SourceCase& spec) {
  return fmt::format(
      "{}, addressing {}, {} tokens, K {}, lengths {}, kv_stride {}, bad values {}, any scale {}",
      to_string(spec.pool), static_cast<int>(spec.addressing), spec.tokens, spec.picks,
      spec.lengths, spec.kv_stride, spec.bad_values, spec.any_scale);
}

SourceCase plain_source(const mla::Variant& variant, PageFormat format, Addressing addressing) {
  return {.pool = {.format = format,
                   .dtype = variant.dtype,
                   .width = variant.head_dim,
                   .placement = variant.aligned_keys ? Placement::kPacked : Placement::kMisaligned},
          .addressing = addressing};
}

void draw_source(SourceCase& spec, bool aligned, Random& random) {
  PoolShape& pool = spec.pool;
  pool.page_size = random.pick({1, 3, 16, 64, 256});
  pool.rank = static_cast<int>(random.between(2, 4));
  const bool packs_aligned = pool.format != PageFormat::kFp8V4 || pool.page_size % 2 == 0;
  pool.placement = aligned ? Placement::kPadded : Placement::kMisaligned;
  if (packs_aligned == aligned && spec.addressing != Addressing::kTensor && random.one_in(2)) {
    pool.placement = Placement::kPacked;
  }
  spec.picks = random.pick<std::int64_t>(
      {random.between(1, 64), random.between(63, 65), 128, random.between(65, 330)});
  spec.tokens = random.pick({random.between(1, 40), random.between(100, 400)});
  spec.lengths = random.one_in(3);
  spec.kv_stride = random.pick({1, 1, 4, 128});
  spec.bad_values = random.one_in(2);
  spec.any_scale = random.one_in(2);
}

/// Prefill chunks, decode steps and empty sequences, perhaps with padding at either end.
void draw_ragged(PagedCase& spec, Random& random) {
  std::vector<std::int64_t> counts(random.between(1, 4));
  for (std::int64_t& count : counts) count = random.pick<std::int64_t>({0, 1, 1, 2, 5});
  const std::int64_t leading = random.one_in(6) ? 1 : 0;
  spec.make_ragged(counts, leading + random.between(0, 2));
  for (std::int64_t& start : spec.q_starts) start += leading;
}

}  // namespace

void PagedCase::make_ragged(const std::vector<std::int64_t>& counts, std::int64_t padding) {
  q_starts = {0};
  for (const std::int64_t count : counts) q_starts.push_back(q_starts.back() + count);
  queries.batch = 1;
  queries.queries = q_starts.back() + padding;
  queries.omit_batch = true;
}

std::string to_string(const PagedCase& spec) {
  return fmt::format("source: {}\nextra: {}\nq_starts [{}]", to_string(spec.source),
                     spec.extra ? to_string(*spec.extra) : "none", fmt::join(spec.q_starts, ", "));
}

PagedCase plain_paged_case(const mla::Variant& variant, Addressing addressing) {
  PagedCase spec{.queries = {.dtype = variant.dtype,
                             .batch = 2,
                             .queries = 1,
                             .group_heads = variant.group_heads,
                             .head_dim = variant.head_dim,
                             .value_dim = variant.value_dim,
                             .keys = 0,
                             .picks = 0},
                 .source = plain_source(variant, variant.format, addressing)};
  if (variant.extra_format != variant.format && addressing != Addressing::kDense) {
    spec.extra = plain_source(variant, variant.extra_format, Addressing::kSlots);
  }
  return spec;
}

PagedCase random_paged_case(const mla::Variant& variant, Addressing addressing,
                            std::uint64_t seed) {
  PagedCase spec = plain_paged_case(variant, addressing);
  Random random(seed << 20);
  Case& queries = spec.queries;
  queries = random_case(variant, seed);
  queries.groups = 1;
  queries.group_heads = std::min<std::int64_t>(queries.group_heads, 128);
  queries.keys = queries.picks = 0;
  queries.lengths_dtype.reset();
  queries.offset = Offset::kDefault;
  // The rows of a broadcast share memory, so those of padding could not be NaN.
  if (queries.q_layout == Layout::kBroadcast) queries.q_layout = Layout::kContiguous;
  draw_source(spec.source, variant.aligned_keys, random);

  if (addressing != Addressing::kDense && (spec.extra || random.one_in(3))) {
    const bool tensor = variant.extra_format == PageFormat::kPlain && random.one_in(3);
    spec.extra = plain_source(
        variant, variant.extra_format,
        tensor ? Addressing::kTensor : random.pick({Addressing::kSlots, Addressing::kTable}));
    draw_source(*spec.extra, variant.aligned_keys, random);
  }
  const bool only_slots = addressing == Addressing::kSlots &&
                          (!spec.extra || spec.extra->addressing == Addressing::kSlots);
  queries.causal &= !only_slots;
  queries.omit_batch &= only_slots;
  if (random.one_in(2)) draw_ragged(spec, random);
  if (random.one_in(3)) spec.q_offset = random.between(0, spec.source.tokens);
  return spec;
}

}  // namespace sparsetile::test
