#include "mla/paged_call.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"

namespace sparsetile::test {
namespace {

using Limits = std::numeric_limits<std::int64_t>;

constexpr std::int64_t kWrap = std::int64_t{1} << 32;

/// Outside 0 to `end`. Some are inside once cut to 32 bits.
std::int64_t bad_value(std::int64_t end, Random& random) {
  return random.pick<std::int64_t>({-1, -1, -2, end, end + 1, kWrap, Limits::min(), Limits::max()});
}

PoolShape pool_shape(const SourceCase& spec) {
  PoolShape shape = spec.pool;
  if (spec.addressing == Addressing::kTensor) {
    shape.page_size = spec.tokens;
    shape.rank = 3;
  }
  return shape;
}

struct Place {
  std::int64_t batch, sequence, position, count;
};

/// Nothing for a padding row.
std::optional<Place> place_of(const PagedCase& spec, std::int64_t row) {
  const std::int64_t rows = spec.queries.queries;
  if (spec.q_starts.empty()) return Place{row / rows, row / rows, row % rows, rows};
  std::vector<std::int64_t> starts = spec.q_starts;
  for (std::int64_t& start : starts) start = std::clamp<std::int64_t>(start, 0, rows);
  const std::int64_t b =
      std::ranges::count_if(starts, [&](auto start) { return start <= row; }) - 1;
  if (b < 0 || b >= spec.sequences()) return std::nullopt;
  return Place{0, b, row - starts[b], starts[b + 1] - starts[b]};
}

/// The indices that a row refers to, before any causal rule.
std::vector<std::int64_t> listed(const SourceArrays& source, std::int64_t row, const Place& place) {
  const SourceCase& spec = source.spec;
  std::vector<std::int64_t> indices;
  if (spec.addressing == Addressing::kDense) {
    indices.resize(std::clamp<std::int64_t>(source.kv_lengths.get_integer(place.sequence), 0,
                                            source.sequence_pages * spec.pool.page_size));
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }
  const std::int64_t length = spec.lengths ? source.lengths.get_integer(row) : spec.picks;
  for (std::int64_t entry = 0; entry < std::min(length, spec.picks); ++entry) {
    indices.push_back(source.indices.get_integer(row * spec.picks + entry));
  }
  return indices;
}

void fill_table(SourceArrays& source, std::vector<std::int64_t>& pages, Random& random) {
  std::iota(pages.begin(), pages.end(), 1);
  random.shuffle(pages);
  for (std::int64_t i = 0; i < source.table.size(); ++i) {
    const bool bad = source.spec.bad_values && random.one_in(8);
    source.table.set_integer(i, bad ? bad_value(std::ssize(pages) + 1, random) : pages[i]);
  }
}

void fill_kv_lengths(SourceArrays& source, Random& random) {
  const SourceCase& spec = source.spec;
  const std::int64_t room = source.sequence_pages * spec.pool.page_size;
  for (std::int64_t sequence = 0; sequence < source.kv_lengths.size(); ++sequence) {
    const std::int64_t length = sequence == 0 ? spec.tokens : random.between(0, spec.tokens);
    const bool bad = spec.bad_values && random.one_in(3);
    source.kv_lengths.set_integer(sequence, bad ? bad_value(room, random) : length);
  }
}

void fill_lists(const PagedCase& call, SourceArrays& source, const std::vector<std::int64_t>& pages,
                Random& random) {
  const SourceCase& spec = source.spec;
  const std::int64_t page_size = source.pool.shape().page_size;
  const bool slots = spec.addressing == Addressing::kSlots;
  const std::int64_t end = slots ? source.pool.slots() : source.sequence_pages * page_size;
  for (std::int64_t row = 0; row < source.indices.rows(); ++row) {
    const std::optional<Place> place = place_of(call, row);
    for (std::int64_t entry = 0; place && entry < spec.picks; ++entry) {
      std::int64_t index = spec.tokens > 0 ? random.between(0, spec.tokens - 1) : -1;
      if (slots && index >= 0) {
        const std::int64_t page =
            pages[place->sequence * source.sequence_pages + index / page_size];
        index = page * page_size + index % page_size;
      }
      if (spec.bad_values && random.one_in(5)) index = bad_value(end, random);
      source.indices.set_integer(row * spec.picks + entry, index);
    }
    const bool bad = spec.bad_values && random.one_in(4);
    source.lengths.set_integer(row,
                               bad ? bad_value(spec.picks, random) : random.between(0, spec.picks));
  }
}

/// Fills the slots that some row refers to. The others stay NaN.
void fill_keys(const PagedCase& call, SourceArrays& source, Random& random) {
  std::vector<bool> filled(source.pool.slots());
  for (std::int64_t row = 0; row < source.indices.rows(); ++row) {
    const std::optional<Place> place = place_of(call, row);
    if (!place) continue;
    for (const std::int64_t index : listed(source, row, *place)) {
      const std::int64_t slot = source.slot_of(place->batch, place->sequence, index);
      if (slot < 0 || filled[slot]) continue;
      filled[slot] = true;
      source.pool.write_random(slot, Random(random.bits()), source.spec.any_scale);
    }
  }
}

KeyRows visible_keys(const PagedCall& call, std::int64_t row) {
  const std::optional<Place> place = place_of(call.spec, row);
  KeyRows keys;
  if (!place) return keys;
  const std::int64_t offset =
      call.spec.q_offset.value_or(call.q_offsets.get_integer(place->sequence));
  for (const SourceArrays& source : call.sources) {
    const std::vector<std::int64_t> indices = listed(source, row, *place);
    const Addressing addressing = source.spec.addressing;
    for (const std::int64_t index : indices) {
      const std::int64_t slot = source.slot_of(place->batch, place->sequence, index);
      if (slot < 0) continue;
      const bool later = addressing == Addressing::kDense
                             ? index > std::ssize(indices) - place->count + place->position
                             : (index + 1) * source.spec.kv_stride - 1 > offset + place->position;
      if (call.spec.queries.causal && addressing != Addressing::kSlots && later) continue;
      keys.push_back(source.pool.read(slot));
    }
  }
  return keys;
}

Source source_on(SourceArrays& arrays, Device device, bool flat) {
  const SourceCase& spec = arrays.spec;
  const auto formed = [&](const Tensor& tensor) { return flat ? without_axis(tensor, 0) : tensor; };
  const Pages pages = arrays.pool.on(device);
  Source source{
      .kv = pages, .indices = formed(arrays.indices.on(device)), .kv_stride = spec.kv_stride};
  if (spec.addressing == Addressing::kTensor) source.kv = formed(pages.data);
  if (spec.lengths) source.lengths = formed(arrays.lengths.on(device));
  if (spec.addressing == Addressing::kTable || spec.addressing == Addressing::kDense) {
    source.block_table = arrays.table.on(device);
  }
  return source;
}

/// Integers in a layout that gives each its own place.
Array integers(const Dims& shape, Layout layout, Random& random) {
  return {random.pick({DType::kInt32, DType::kInt64}), shape,
          layout == Layout::kBroadcast ? Layout::kContiguous : layout};
}

}  // namespace

SourceArrays::SourceArrays(const PagedCase& call, const SourceCase& spec, Random& random)
    : spec(spec),
      sequence_pages(ceil_div(spec.tokens, pool_shape(spec).page_size)),
      pool(pool_shape(spec), spec.addressing == Addressing::kTensor
                                 ? call.queries.batch
                                 : 1 + call.sequences() * sequence_pages),
      indices(integers({call.queries.batch, call.queries.queries, spec.picks},
                       call.queries.indices_layout, random)),
      lengths(integers(leading(indices.shape()), call.queries.options_layout, random)),
      table(integers({call.sequences(), sequence_pages}, call.queries.options_layout, random)),
      kv_lengths(integers({call.sequences()}, call.queries.options_layout, random)) {
  std::vector<std::int64_t> pages(table.size());
  fill_table(*this, pages, random);
  fill_kv_lengths(*this, random);
  fill_lists(call, *this, pages, random);
  fill_keys(call, *this, random);
}

std::int64_t SourceArrays::slot_of(std::int64_t batch, std::int64_t sequence,
                                   std::int64_t index) const {
  const std::int64_t page_size = pool.shape().page_size;
  if (index < 0) return -1;
  if (spec.addressing == Addressing::kSlots) return index < pool.slots() ? index : -1;
  if (index >= sequence_pages * page_size) return -1;
  if (spec.addressing == Addressing::kTensor) return batch * page_size + index;
  const std::int64_t page = table.get_integer(sequence * sequence_pages + index / page_size);
  if (page < 0 || page >= pool.slots() / page_size) return -1;
  return page * page_size + index % page_size;
}

PagedCall::PagedCall(const PagedCase& spec) : spec(spec), queries(spec.queries) {
  Random random(spec.queries.seed + kWrap);
  sources.emplace_back(spec, spec.source, random);
  if (spec.extra) sources.emplace_back(spec, *spec.extra, random);
  q_starts = integers({std::ssize(spec.q_starts)}, spec.queries.options_layout, random);
  for (std::int64_t i = 0; i < q_starts.size(); ++i) q_starts.set_integer(i, spec.q_starts[i]);
  q_offsets = integers({spec.sequences()}, spec.queries.options_layout, random);
  const std::int64_t end = spec.source.tokens * spec.source.kv_stride;
  for (std::int64_t i = 0; i < q_offsets.size(); ++i) {
    q_offsets.set_integer(i, random.one_in(8) ? -2 : random.between(end / 4, end));
  }
  const std::vector<float> unused(spec.queries.head_dim, kNaN);
  for (std::int64_t row = 0; row < queries.q.rows(); ++row) {
    if (!place_of(spec, row / spec.queries.heads())) queries.q.set_row(row, unused);
  }
}

PagedArguments PagedCall::arguments(Device device) {
  const Arguments common = queries.arguments(device);
  const bool flat = common.q.rank() == 3;
  const Source source = source_on(sources.front(), device, flat);
  PagedArguments made{common.q, source.kv, source.indices, common.result, common.options};
  SparseMlaOptions& options = made.options;
  options.lengths = source.lengths;
  options.block_table = source.block_table;
  options.kv_stride = source.kv_stride;
  options.q_offset = q_offsets.on(device);
  if (spec.q_offset) options.q_offset = *spec.q_offset;
  if (!spec.q_starts.empty()) options.q_starts = q_starts.on(device);
  if (spec.extra) options.extra = source_on(sources.back(), device, flat);
  if (spec.source.addressing == Addressing::kDense) {
    made.kv_lengths = sources.front().kv_lengths.on(device);
  }
  return made;
}

void PagedCall::run(const PagedArguments& in) {
  const SparseMlaOptions& options = in.options;
  if (!in.kv_lengths) {
    queries.run_with_workspace(
        sparse_mla_workspace_bytes(in.q, in.kv, in.indices, in.result, options),
        [&](const Context& context) {
          sparse_mla(in.q, in.kv, in.indices, in.result, options, context);
        });
    return;
  }
  const DenseMlaOptions dense{.scale = options.scale,
                              .value_dim = options.value_dim,
                              .sink = options.sink,
                              .causal = options.causal,
                              .batch_invariant = options.batch_invariant,
                              .lse_convention = options.lse_convention,
                              .q_starts = options.q_starts};
  const auto& pages = std::get<Pages>(in.kv);
  const Tensor& table = *options.block_table;
  queries.run_with_workspace(
      dense_mla_workspace_bytes(in.q, pages, table, *in.kv_lengths, in.result, dense),
      [&](const Context& context) {
        dense_mla(in.q, pages, table, *in.kv_lengths, in.result, dense, context);
      });
}

testing::AssertionResult matches_reference(const PagedCall& call) {
  std::int64_t most_keys = 0;
  for (const SourceArrays& source : call.sources) {
    const SourceCase& spec = source.spec;
    most_keys += spec.addressing == Addressing::kDense ? spec.tokens : spec.picks;
  }
  return matches_reference(call.queries, most_keys,
                           [&](std::int64_t row) { return visible_keys(call, row); })
         << "\n"
         << to_string(call.spec);
}

testing::AssertionResult is_right(const PagedCase& spec, Device device) {
  PagedCall call(spec);
  try {
    call.run(device);
  } catch (const Error& error) {
    return testing::AssertionFailure() << error.what() << "\n" << to_string(spec);
  }
  return matches_reference(call);
}

}  // namespace sparsetile::test
