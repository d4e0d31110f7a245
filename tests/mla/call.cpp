#include "mla/call.h"

#include <algorithm>
#include <limits>

#include "mla/index_lists.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/workspace.h"

namespace sparsetile::test {
namespace {

using Limits = std::numeric_limits<std::int64_t>;

/// Whole numbers up to this are exact in bfloat16.
constexpr std::int64_t kLevels = 256;

bool has_offset_tensor(const Case& spec) {
  return spec.offset == Offset::kTensor || spec.offset == Offset::kExtremeTensor;
}

void add_lengths(Call& call, Random& random) {
  const Case& spec = call.spec;
  call.lengths = Array(*spec.lengths_dtype, {spec.batch, spec.queries}, spec.options_layout);
  for (std::int64_t query = 0; query < call.lengths.size(); ++query) {
    const auto odd = random.pick<std::int64_t>({0, 1, -1, spec.picks, spec.picks + 1, Limits::min(),
                                                Limits::max(), (std::int64_t{1} << 32) + 1});
    call.lengths.set_integer(query, random.one_in(4) ? odd : random.between(0, spec.picks));
  }
}

void add_sink(Call& call, Random& random) {
  call.sink = Array(*call.spec.sink_dtype, {call.spec.heads()}, call.spec.options_layout);
  for (std::int64_t head = 0; head < call.sink.size(); ++head) {
    const float odd = random.pick({kInfinity, -kInfinity, 300.0F, -300.0F});
    // The first head stays ordinary, so that some result is not zero.
    call.sink.set(head, head > 0 && random.one_in(4) ? odd : 3 * random.normal());
  }
}

std::int64_t draw_offset(const Case& spec, Random& random) {
  if (spec.offset == Offset::kNumber || spec.offset == Offset::kTensor) {
    const std::int64_t end = spec.keys * spec.kv_stride;
    return random.one_in(6) ? random.between(-spec.queries, spec.kv_stride)
                            : random.between(end / 4, end) - spec.queries / 2;
  }
  constexpr std::int64_t kWrap = std::int64_t{1} << 32;
  return random.pick(
      {Limits::max(), Limits::max(), kWrap, kWrap / 2 - 1, 5 - kWrap, Limits::min()});
}

void add_offsets(Call& call, Random& random) {
  const Case& spec = call.spec;
  if (has_offset_tensor(spec)) {
    call.q_offsets =
        Array(random.pick({DType::kInt32, DType::kInt64}), {spec.batch}, spec.options_layout);
    for (std::int64_t sequence = 0; sequence < spec.batch; ++sequence) {
      call.q_offsets.set_integer(sequence, draw_offset(spec, random));
    }
  } else if (spec.offset != Offset::kDefault) {
    call.q_offset = draw_offset(spec, random);
  }
}

/// Fills the rows that some list picks. The others stay NaN.
void fill_keys(Call& call, Random& random) {
  const Case& spec = call.spec;
  std::vector<bool> filled(call.kv.rows());
  for (std::int64_t list = 0; list < call.indices.rows(); ++list) {
    for (const std::int64_t index : call.picked_rows(list)) {
      const std::int64_t row = call.kv_row(list, index);
      if (filled[row]) continue;
      filled[row] = true;
      call.kv.set_normal_row(row, Random(random.bits()));
      if (spec.scores == Scores::kNormal) continue;
      std::int64_t level = index * kLevels / spec.keys;
      if (spec.scores == Scores::kJumping) level = level / 64 * 64 + index % 2;
      call.kv.set((row + 1) * spec.head_dim - 1, static_cast<float>(level) / kLevels);
    }
  }
}

/// Each head sees only the keys' levels, times a power of two of either sign.
void fill_level_queries(Call& call, Random& random) {
  std::vector<float> values(call.spec.head_dim);
  for (std::int64_t row = 0; row < call.q.rows(); ++row) {
    values.back() = kLevels * random.pick({1.0F, 1.0F, 0.5F, 0.0625F, -1.0F});
    call.q.set_row(row, values);
  }
}

/// Leaves out the dimensions that the case says to.
void apply_form(const Case& spec, Arguments& arguments) {
  if (spec.groups == 1 && spec.omit_kv_groups) arguments.kv = without_axis(arguments.kv, 2);
  if (spec.groups == 1 && spec.omit_index_groups) {
    arguments.indices = without_axis(arguments.indices, 2);
  }
  if (spec.batch != 1 || !spec.omit_batch) return;
  SparseMlaResult& result = arguments.result;
  for (Tensor* tensor :
       {&arguments.q, &arguments.kv, &arguments.indices, &result.out, &result.lse}) {
    *tensor = without_axis(*tensor, 0);
  }
  for (std::optional<Tensor>* tensor : {&arguments.options.lengths, &result.max_logits}) {
    if (*tensor) *tensor = without_axis(**tensor, 0);
  }
}

}  // namespace

Call::Call(const Case& spec)
    : spec(spec),
      q(spec.dtype, {spec.batch, spec.queries, spec.heads(), spec.head_dim}, spec.q_layout),
      kv(spec.dtype, {spec.batch, spec.keys, spec.groups, spec.head_dim}, spec.kv_layout),
      indices(spec.index_dtype, {spec.batch, spec.queries, spec.groups, spec.picks},
              spec.indices_layout),
      out(spec.dtype, {spec.batch, spec.queries, spec.heads(), spec.value_dim}, spec.out_layout,
          Array::Role::kResult),
      lse(DType::kFloat32, {spec.batch, spec.queries, spec.heads()}, spec.lse_layout,
          Array::Role::kResult),
      max_logits(DType::kFloat32, lse.shape(), spec.out_layout, Array::Role::kResult) {
  Random random(spec.seed);
  fill_index_lists(spec, random, indices);
  if (spec.lengths_dtype) add_lengths(*this, random);
  if (spec.sink_dtype) add_sink(*this, random);
  add_offsets(*this, random);
  fill_keys(*this, random);
  if (spec.scores == Scores::kNormal) {
    q.fill_normal(random);
  } else {
    fill_level_queries(*this, random);
  }
}

Arguments Call::arguments(Device device) {
  for (Array* result : {&out, &lse, &max_logits}) result->poison();
  Arguments made{.q = q.on(device),
                 .kv = kv.on(device),
                 .indices = indices.on(device),
                 .result = {.out = out.on(device), .lse = lse.on(device)},
                 .options = {.scale = spec.scale,
                             .value_dim = spec.value_dim,
                             .causal = spec.causal,
                             .kv_stride = spec.kv_stride,
                             .batch_invariant = spec.batch_invariant,
                             .lse_convention = spec.lse_convention}};
  if (spec.max_logits) made.result.max_logits = max_logits.on(device);
  if (spec.lengths_dtype) made.options.lengths = lengths.on(device);
  if (spec.sink_dtype) made.options.sink = sink.on(device);
  if (has_offset_tensor(spec)) made.options.q_offset = q_offsets.on(device);
  if (q_offset) made.options.q_offset = *q_offset;
  apply_form(spec, made);
  return made;
}

void Call::run(const Arguments& in) {
  run_with_workspace(sparse_mla_workspace_bytes(in.q, in.kv, in.indices, in.result, in.options),
                     [&](const Context& context) {
                       sparse_mla(in.q, in.kv, in.indices, in.result, in.options, context);
                     });
}

void Call::run_with_workspace(std::size_t bytes,
                              const std::function<void(const Context&)>& operation) {
  const GuardedWorkspace workspace(bytes);
  operation(workspace.context());
  fetch_results();
  EXPECT_TRUE(workspace.is_intact()) << "wrote past the workspace";
}

void Call::fetch_results() {
  for (Array* result : {&out, &lse, &max_logits}) result->fetch();
}

std::vector<std::int64_t> Call::picked_rows(std::int64_t list) const {
  const std::int64_t length =
      spec.lengths_dtype ? lengths.get_integer(list / spec.groups) : spec.picks;
  std::vector<std::int64_t> rows;
  for (std::int64_t entry = 0; entry < std::min(length, spec.picks); ++entry) {
    const std::int64_t index = indices.get_integer(list * spec.picks + entry);
    if (index >= 0 && index < spec.keys) rows.push_back(index);
  }
  return rows;
}

std::int64_t Call::kv_row(std::int64_t list, std::int64_t index) const {
  const std::int64_t sequence = list / spec.groups / spec.queries;
  return (sequence * spec.keys + index) * spec.groups + list % spec.groups;
}

testing::AssertionResult is_right(const Case& spec, Device device) {
  Call call(spec);
  try {
    call.run(device);
  } catch (const Error& error) {
    return testing::AssertionFailure() << error.what() << "\n" << to_string(spec);
  }
  return matches_reference(call);
}

}  // namespace sparsetile::test
