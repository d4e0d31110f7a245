#include "attention/call.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "attention/functions.h"
#include "attention/rotation.h"
#include "core/arithmetic.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/stream.h"
#include "support/workspace.h"

namespace sparsetile::test::attn {
namespace {

constexpr std::int64_t kLargestOffset = std::int64_t{1} << 28;

Array integers(const Case& spec, Random& random, const std::vector<std::int64_t>& values) {
  Array array(random.pick({DType::kInt32, DType::kInt64}), {std::ssize(values)},
              spec.options_layout);
  for (std::int64_t i = 0; i < array.size(); ++i) {
    const auto odd = random.pick<std::int64_t>(
        {-1, INT64_MIN, INT64_MAX, (std::int64_t{1} << 32) + 1, values[i] / 2});
    array.set_integer(i, spec.wild && random.one_in(4) ? odd : values[i]);
  }
  return array;
}

void add_lengths(Call& call, Random& random) {
  const Case& spec = call.spec;
  const bool paged = spec.key.paged();
  if (!spec.ragged || paged) {
    call.rows = spec.queries[0];
    call.key_rows =
        round_up(std::ranges::max(spec.keys) + spec.padding, paged ? spec.page_size : 1);
    call.has_kv_lengths = paged || std::ranges::min(spec.keys) < call.key_rows;
    if (call.has_kv_lengths) call.kv_lengths = integers(spec, random, spec.keys);
  }
  if (!spec.ragged) return;
  const auto starts = [&](const std::vector<std::int64_t>& lengths, std::int64_t& total) {
    std::vector<std::int64_t> values{random.one_in(2) ? spec.padding / 2 : 0};
    for (const std::int64_t length : lengths) values.push_back(values.back() + length);
    total = values.back() - values.front() + spec.padding;
    return integers(spec, random, values);
  };
  call.q_starts = starts(spec.queries, call.rows);
  if (!paged) call.kv_starts = starts(spec.keys, call.key_rows);
}

void add_options(Call& call, Random& random) {
  const Case& spec = call.spec;
  std::vector<std::int64_t> offsets;
  offsets.reserve(spec.batch());
  for (std::int64_t b = 0; b < spec.batch(); ++b) {
    offsets.push_back(random.between(-spec.queries[b] / 2, spec.keys[b]));
  }
  call.q_offset = random.one_in(2) ? 0 : offsets[0];
  call.q_offsets = integers(spec, random, offsets);
  call.sink = Array(random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16}),
                    {spec.heads()}, spec.options_layout);
  for (std::int64_t head = 0; head < spec.heads(); ++head) {
    const float odd = random.pick({kInfinity, -kInfinity, 300.0F, -300.0F});
    call.sink.set(head, head > 0 && random.one_in(4) ? odd : 3 * random.normal());
  }
}

void add_tables(Call& call, Random& random) {
  const Case& spec = call.spec;
  // Sometimes shorter than the keys, so that look-ups are clamped.
  const std::int64_t length =
      std::max<std::int64_t>(1, std::ranges::max(spec.keys) - random.between(0, 9));
  call.documents = Array(DType::kInt32, {spec.batch(), length}, spec.options_layout);
  std::int64_t id = 0;
  for (std::int64_t i = 0; i < call.documents.size(); ++i) {
    if (random.one_in(170)) id = random.between(-2, 2);
    call.documents.set_integer(i, id);
  }
  call.gaps = Array(DType::kInt64, {spec.heads()}, spec.options_layout);
  for (std::int64_t h = 0; h < spec.heads(); ++h) call.gaps.set_integer(h, random.between(0, 7));
  call.biases = Array(DType::kBFloat16, {spec.heads(), random.between(1, 90)}, spec.options_layout);
  call.biases.fill_normal(random);
  call.prefix = random.pick<std::int64_t>({0, 0, 5, 140});
  call.hidden = random.between(0, 40);
}

void add_blocks(Call& call, Random& random) {
  const Case& spec = call.spec;
  MaskShape& shape = call.mask_shape;
  shape = {spec.batch(), spec.heads(), call.rows, call.key_rows, spec.block};
  if (spec.ragged) {  // Whole blocks, since clamped starts can make a sequence longer.
    shape.queries = round_up(std::ranges::max(spec.queries), spec.block.rows);
    shape.keys = round_up(std::ranges::max(spec.keys), spec.block.columns);
  }
  if (spec.masking != Masking::kBlocks) return;
  if (random.one_in(2)) shape.batch = 1;
  if (random.one_in(2)) shape.heads = 1;
  call.blocks_shape = {shape.batch, shape.heads, ceil_div(shape.queries, spec.block.rows),
                       ceil_div(shape.keys, spec.block.columns)};
  call.blocks.resize(element_count(call.blocks_shape));
  for (std::int8_t& kind : call.blocks) {
    kind = static_cast<std::int8_t>(
        random.between(1, 8) <= spec.visited_eighths ? random.between(1, 2) : 0);
  }
}

void fill_rows(Array& array, std::int64_t first, std::int64_t count, Random& random) {
  const std::int64_t heads = array.shape()[2];
  for (std::int64_t row = first * heads; row < (first + count) * heads; ++row) {
    array.set_normal_row(row, Random(random.bits()));
  }
}

/// Deals out shuffled pages, and gives their count. Some are spare, and sequences share some.
std::int64_t add_block_table(Call& call, Random& random) {
  const Case& spec = call.spec;
  const std::vector<Extent> extents = call.extents();
  const std::int64_t columns = call.key_rows / spec.page_size;
  std::int64_t pages = 2;
  for (const Extent& extent : extents) pages += ceil_div(extent.keys, spec.page_size);
  std::vector<std::int64_t> free(pages);
  std::iota(free.begin(), free.end(), 0);
  random.shuffle(free);
  call.block_table = Array(random.pick({DType::kInt32, DType::kInt64}), {spec.batch(), columns},
                           spec.options_layout);
  for (std::int64_t i = 0; i < call.block_table.size(); ++i) {
    const std::int64_t first = i % columns * spec.page_size;
    const auto absent = random.pick<std::int64_t>(
        {-1, -1, -2, pages, INT64_MIN, INT64_MAX, (std::int64_t{1} << 32) + 1});
    std::int64_t page = free.back();
    if (first >= extents[i / columns].keys) {
      page = random.one_in(2) ? free.front() : absent;
    } else if (spec.holes && random.one_in(4)) {
      page = absent;
    } else if (i >= columns && first + spec.page_size <= extents[0].keys && random.one_in(8) &&
               first + spec.page_size <= extents[i / columns].keys) {
      page = call.block_table.get_integer(i % columns);
    } else {
      free.pop_back();
    }
    call.block_table.set_integer(i, page);
  }
  return pages;
}

void add_scales(Call& call, Random& random) {
  const Case& spec = call.spec;
  for (Array* scale : {&call.k_scale, &call.v_scale}) {
    if (random.one_in(5)) continue;
    *scale =
        Array(random.pick({DType::kFloat32, DType::kFloat32, DType::kBFloat16}),
              random.pick<Dims>({{}, {1}, {spec.kv_heads}, {spec.kv_heads}}), spec.options_layout);
    for (std::int64_t i = 0; i < scale->size(); ++i) {
      scale->set(i, static_cast<float>(random.between(30, 170)) / 100);
    }
  }
}

void add_rotation(Call& call, Random& random) {
  const Case& spec = call.spec;
  const std::int64_t most = spec.key.head_dim / 2;
  const auto pairs =
      random.pick({most, most, ceil_div<std::int64_t>(most, 2), random.between(1, most)});
  call.frequencies = Array(DType::kFloat32, {spec.batch(), pairs}, spec.options_layout);
  call.places = Array(DType::kInt32, {spec.batch(), 2}, spec.options_layout);
  for (std::int64_t b = 0; b < spec.batch(); ++b) {
    const float base = random.pick({1e4F, 5e5F});
    for (std::int64_t i = 0; i < pairs; ++i) {
      call.frequencies.set(b * pairs + i,
                           std::pow(base, -static_cast<float>(i) / static_cast<float>(pairs)));
    }
    call.places.set_integer(2 * b, random.pick({0, 4, 70}));
    // A negative shift stands for the large angles of a long context.
    call.places.set_integer(2 * b + 1, random.pick({0, 3, 45, -100'000}));
  }
  call.rotation_factor = random.pick({1.0F, 1.14F});
  call.interleaved = random.one_in(2);
  call.has_positions = spec.ragged && !random.one_in(3);
  call.positions = Array(DType::kInt32, {call.rows}, spec.options_layout);
  for (std::int64_t i = 0; i < call.rows; ++i)
    call.positions.set_integer(i, random.between(0, 900));
  avoid_rounding_ties(call, random);
}

void add_page_pool(Call& call, Random& random) {
  const Case& spec = call.spec;
  const Key& key = spec.key;
  const std::int64_t pages = add_block_table(call, random);
  const bool quantised = key.storage == Storage::kE4m3Pages;
  const auto pool = [&](std::int64_t width, Layout layout) {
    // Padding is in units of 8 elements, which keeps only rows of 16 bits aligned.
    if (quantised && layout == Layout::kPadded) layout = Layout::kContiguous;
    return Array(quantised ? DType::kFloat8E4M3 : key.dtype,
                 spec.head_major ? Dims{pages, spec.kv_heads, spec.page_size, width}
                                 : Dims{pages, spec.page_size, spec.kv_heads, width},
                 layout);
  };
  call.k = pool(key.head_dim, spec.qkv_layouts[1]);
  call.v = pool(key.value_dim, spec.qkv_layouts[2]);
  const std::vector<Extent> extents = call.extents();
  for (std::int64_t b = 0; b < spec.batch(); ++b) {
    for (std::int64_t n = 0; n < extents[b].keys * spec.kv_heads; ++n) {
      const std::int64_t row = call.key_row(b, extents[b], n / spec.kv_heads, n % spec.kv_heads);
      if (row < 0) continue;
      for (Array* array : {&call.k, &call.v}) array->set_normal_row(row, Random(random.bits()));
    }
  }
  if (quantised) add_scales(call, random);
  if (key.rotated) add_rotation(call, random);
}

}  // namespace

Call::Call(const Case& spec) : spec(spec) {
  Random random(spec.seed);
  add_lengths(*this, random);
  add_options(*this, random);
  add_tables(*this, random);
  add_blocks(*this, random);
  const Key& key = spec.key;
  const std::int64_t batch = spec.ragged ? 1 : spec.batch();
  q = Array(key.dtype, {batch, rows, spec.heads(), key.head_dim}, spec.qkv_layouts[0]);
  if (key.paged()) {
    add_page_pool(*this, random);
  } else {
    k = Array(key.dtype, {batch, key_rows, spec.kv_heads, key.head_dim}, spec.qkv_layouts[1]);
    v = Array(key.dtype, {batch, key_rows, spec.kv_heads, key.value_dim}, spec.qkv_layouts[2]);
  }
  out = Array(key.dtype, {batch, rows, spec.heads(), key.value_dim}, spec.out_layout,
              Array::Role::kResult);
  lse = Array(DType::kFloat32, {batch, rows, spec.heads()}, spec.options_layout,
              Array::Role::kResult);
  for (const Extent& extent : extents()) {
    fill_rows(q, extent.q_begin, extent.queries, random);
    if (key.paged()) continue;
    fill_rows(k, extent.kv_begin, extent.keys, random);
    fill_rows(v, extent.kv_begin, extent.keys, random);
  }
}

std::vector<Extent> Call::extents() const {
  const auto cut = [](const Array& array, std::int64_t i, std::int64_t limit) {
    return std::clamp<std::int64_t>(array.get_integer(i), 0, limit);
  };
  std::vector<Extent> all;
  std::int64_t furthest = 0;
  for (std::int64_t b = 0; b < spec.batch(); ++b) {
    Extent one{b * rows, rows, b * key_rows, key_rows, q_offset};
    if (spec.ragged) {
      one.q_begin = furthest = std::max(furthest, cut(q_starts, b, rows));
      one.queries = std::max<std::int64_t>(0, cut(q_starts, b + 1, rows) - one.q_begin);
    }
    if (spec.ragged && !spec.key.paged()) {
      one.kv_begin = cut(kv_starts, b, key_rows);
      one.keys = std::max<std::int64_t>(0, cut(kv_starts, b + 1, key_rows) - one.kv_begin);
    } else if (has_kv_lengths) {
      one.keys = cut(kv_lengths, b, key_rows);
    }
    if (spec.offset == Offset::kTensor) {
      one.q_offset = std::clamp(q_offsets.get_integer(b), -kLargestOffset, kLargestOffset);
    } else if (spec.offset == Offset::kDefault) {
      one.q_offset = spec.masking == Masking::kBuilt ? mask_shape.keys - mask_shape.queries
                                                     : one.keys - one.queries;
    }
    all.push_back(one);
  }
  return all;
}

std::int64_t Call::key_row(std::int64_t b, const Extent& extent, std::int64_t j,
                           std::int64_t head) const {
  if (!spec.key.paged()) return (extent.kv_begin + j) * spec.kv_heads + head;
  const std::int64_t page = block_table.get_integer(b * block_table.width() + j / spec.page_size);
  if (page < 0 || page >= k.shape()[0]) return -1;
  const std::int64_t slot = j % spec.page_size;
  return spec.head_major ? (page * spec.kv_heads + head) * spec.page_size + slot
                         : (page * spec.page_size + slot) * spec.kv_heads + head;
}

void Call::add_pages(Device device, Arguments& arguments) {
  for (Tensor* pages : {&arguments.k, &arguments.v}) {
    if (!spec.head_major) break;
    std::swap(pages->shape[1], pages->shape[2]);
    std::swap(pages->strides[1], pages->strides[2]);
  }
  arguments.options.block_table = block_table.on(device);
  if (k_scale.size() > 0) arguments.options.k_scale = k_scale.on(device);
  if (v_scale.size() > 0) arguments.options.v_scale = v_scale.on(device);
  if (!spec.key.rotated) return;
  arguments.extras.rotation = {frequencies.on(device), places.on(device), rotation_factor,
                               interleaved};
  if (has_positions) arguments.extras.rotation->positions = positions.on(device);
}

void Call::add_mask(Device device, AttentionOptions& options) {
  std::optional<MaskFunction> function;
  if (spec.key.mask_function)
    function = mask_function(documents.on(device), gaps.on(device), prefix);
  if (spec.masking == Masking::kNone) return;
  if (spec.masking == Masking::kFunction) {
    options.mask = *function;
    return;
  }
  lists_ = PlainArray::lists(mask_shape, device);
  if (spec.masking == Masking::kBuilt) {
    options.mask =
        block_mask(*function, mask_shape, lists_.tensor(), options.q_offset, {thread_stream});
    options.q_offset = {};  // The mask keeps it.
    return;
  }
  given_blocks_ = PlainArray(blocks, DType::kInt8, blocks_shape, device);
  options.mask = block_mask_from_blocks(given_blocks_.tensor(), mask_shape, lists_.tensor(),
                                        function, {thread_stream});
}

Arguments Call::arguments(Device device) {
  out.poison();
  lse.poison();
  const auto formed = [&](Array& array) {
    return spec.ragged ? without_axis(array.on(device), 0) : array.on(device);
  };
  const bool paged = spec.key.paged();
  Arguments made{formed(q),
                 paged ? k.on(device) : formed(k),
                 paged ? v.on(device) : formed(v),
                 {formed(out), formed(lse)},
                 {.causal = spec.causal,
                  .window = spec.window,
                  .scale = spec.scale,
                  .batch_invariant = spec.batch_invariant}};
  AttentionOptions& options = made.options;
  if (spec.key.softcap) options.softcap = kSoftcap;
  if (spec.key.score_function) options.score = score_function(biases.on(device), hidden);
  if (spec.sink) options.sink = sink.on(device);
  if (spec.offset == Offset::kNumber) options.q_offset = q_offset;
  if (spec.offset == Offset::kTensor) options.q_offset = q_offsets.on(device);
  if (has_kv_lengths) options.kv_lengths = kv_lengths.on(device);
  if (spec.ragged) options.q_starts = q_starts.on(device);
  if (spec.ragged && !paged) options.kv_starts = kv_starts.on(device);
  if (paged) add_pages(device, made);
  add_mask(device, options);
  return made;
}

void Call::run(const Arguments& arguments) {
  const auto& [queries, keys, values, result, options, extras] = arguments;
  sparsetile::attn::PreparedCall call(queries, keys, values, result, options, extras);
  const GuardedWorkspace workspace(call.workspace_bytes());
  call.run(workspace.context());
  out.fetch();
  lse.fetch();
  EXPECT_TRUE(workspace.is_intact()) << "wrote past the workspace";
}

testing::AssertionResult is_right(const Case& spec, Device device) {
  Call call(spec);
  try {
    call.run(device);
  } catch (const Error& error) {
    return testing::AssertionFailure() << error.what() << "\n" << to_string(spec);
  }
  return matches_reference(call) << "\n" << to_string(spec);
}

}  // namespace sparsetile::test::attn
