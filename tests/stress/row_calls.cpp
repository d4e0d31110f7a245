// The operations that move, score, pick and sum rows.

#include <deque>
#include <future>
#include <mutex>

#include "gpu/timing.h"
#include "indexer/random_cases.h"
#include "kv_cache/naive.h"
#include "merge/state.h"
#include "moe/random_cases.h"
#include "moe/rows_call.h"
#include "pages/random_cases.h"
#include "stress/calls.h"
#include "support/stream.h"

namespace sparsetile::test::stress {
namespace {

/// Each rank is a thread, with a stream of its own on the GPU.
Verdict layer_is_exact(moe::GroupOptions options, const Layer& layer, Device device) {
  options.device = device;
  std::deque<gpu::Stream> streams;
  std::vector<moe::Rank> ranks = moe::local_group(static_cast<int>(layer.tokens.size()), options);
  std::vector<std::future<Verdict>> passes;
  for (moe::Rank& rank : ranks) {
    void* stream = device.type == DeviceType::kCuda ? streams.emplace_back(0).handle() : nullptr;
    passes.push_back(std::async(std::launch::async, [&rank, &layer, stream] {
      thread_stream = stream;
      return LayerPass(rank, layer, stream).run();
    }));
  }
  for (std::future<Verdict>& pass : passes) {
    if (Verdict verdict = pass.get(); !verdict) return verdict << " on " << to_string(device);
  }
  return testing::AssertionSuccess();
}

}  // namespace

Verdict try_pages(std::uint64_t seed) {
  Random random(seed);
  const PoolShape shape = random_pool_shape(random.pick(kFormats), random, false);
  PagePool gpu(shape, 1 + 200 / shape.page_size);
  PagePool cpu(shape, 1 + 200 / shape.page_size);
  Array slots = random_slots(cpu, random, 100);
  const bool plain = shape.format == PageFormat::kPlain;
  const Dims rows_shape = read_pages_out_shape(cpu.on(kCpu), slots.on(kCpu));
  Array rows(
      plain ? shape.dtype : random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32}),
      rows_shape, input_layout(random));
  fill_rows(rows, random);
  const Layout layout = result_layout(random);
  const auto round_trip = [&](PagePool& pool, Device device) {
    Array read(plain ? shape.dtype : DType::kBFloat16, rows_shape, layout, Array::Role::kResult);
    const Pages pages = pool.on(device);
    const Tensor places = slots.on(device);
    write_pages(pages, places, rows.on(device), {thread_stream});
    read_pages(pages, places, read.on(device), {thread_stream});
    pool.fetch();
    read.fetch();
    return read;
  };
  const Array expected = round_trip(cpu, kCpu);
  const Array actual = round_trip(gpu, kGpu);
  if (gpu.memory() == cpu.memory()) return have_same_bits(actual, expected);
  return testing::AssertionFailure() << "the pages differ from the CPU's: " << to_string(shape);
}

Verdict try_merge_states(std::uint64_t seed) {
  Random random(seed);
  const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16});
  const Dims shape{random.between(1, 9), random.between(1, 9), random.pick({1, 40, 100, 128, 512})};
  const bool packed = random.one_in(2);
  const auto new_state = [&] {
    const Layout layout = packed ? Layout::kContiguous : result_layout(random);
    return State(dtype, shape, layout, result_layout(random));
  };
  const float level = random.pick({0.0F, 500.0F, -500.0F});
  std::vector<State> parts;
  for (std::int64_t left = random.between(1, 9); left > 0; --left) {
    fill(parts.emplace_back(new_state()), random, level, false);
  }
  const auto merged_on = [&](Device device) {
    std::vector<AttentionState> views;
    views.reserve(parts.size());
    for (State& part : parts) views.push_back(part.on(device));
    State merged = new_state();
    merge_states(views, merged.on(device), {thread_stream});
    merged.fetch();
    return merged;
  };
  const State cpu = merged_on(kCpu);
  const State gpu = merged_on(kGpu);
  const Verdict close = have_close_values(gpu.out, cpu.out);
  return close ? have_close_logarithms(gpu.lse, cpu.lse) : close;
}

// What a score is allowed depends on its terms, so float64 judges both sides. Picks are exact for
// the scores of their own back end: the CPU's top_k of the GPU's scores must give the GPU's picks.
Verdict try_indexer(std::uint64_t seed) {
  IndexCall call(random_index_case(seed, false));
  Array scores = call.new_scores();
  run_index_scores(call.arguments(kCpu), scores);
  if (Verdict right = call.are_right(scores); !right) return right << " on the CPU";
  scores = call.new_scores();
  const IndexArguments arguments = call.arguments(kGpu);
  run_index_scores(arguments, scores);
  if (Verdict right = call.are_right(scores); !right) return right << "\n" << to_string(call.spec);
  Array gpu = call.new_picks();
  run_select_tokens(arguments, gpu);
  Array cpu = call.new_picks();
  run_top_k(scores.on(kCpu), {}, cpu);
  return have_same_bits(gpu, cpu) << "\n" << to_string(call.spec);
}

Verdict try_top_k(std::uint64_t seed) {
  TopKCall cpu(seed);
  TopKCall gpu(seed);
  cpu.run(kCpu);
  gpu.run(kGpu);
  return have_same_bits(gpu.picks, cpu.picks);
}

Verdict try_rope(std::uint64_t seed) {
  Random random(seed);
  const std::int64_t head_dim = random.pick({2, 7, 64, 100, 128, 576});
  const Rope rope = kv::NaiveRope::random(head_dim, random).rope(head_dim);
  const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  const Dims shape{random.between(1, 40), random.pick({1, 3, 20}), head_dim};
  Array x(dtype, shape, input_layout(random));
  x.fill_normal(random);
  Array positions(random.pick({DType::kInt32, DType::kInt64}), {shape[0]}, input_layout(random));
  const std::int64_t furthest = random.pick({20, 200, 2'000'000'000});
  for (std::int64_t t = 0; t < shape[0]; ++t)
    positions.set_integer(t, random.between(-2, furthest));
  std::optional<std::int64_t> length;
  if (random.one_in(2)) length = random.between(0, furthest);
  const auto rotated_on = [&](Device device) {
    Array out(dtype, shape, result_layout(random), Array::Role::kResult);
    rope.apply(x.on(device), positions.on(device), out.on(device), length, {thread_stream});
    out.fetch();
    return out;
  };
  const Array cpu = rotated_on(kCpu);
  return have_close_values(rotated_on(kGpu), cpu);
}

Verdict try_reduce_rows(std::uint64_t seed) {
  const auto reduced_on = [&](Device device) {
    Random random(seed);
    const bool aligned = !random.one_in(3);
    const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16});
    RowsCall call(random_sizes(aligned, random), dtype, aligned, random);
    call.run(device);
    return std::move(call.out);
  };
  return have_same_bits(reduced_on(kGpu), reduced_on(kCpu));
}

// A pass compares rows and sums with their definition bit for bit, so the two sides are equal.
Verdict try_moe_layer(std::uint64_t seed) {
  Random random(seed);
  const auto ranks = static_cast<int>(random.between(1, 4));
  moe::GroupOptions options = random_options(random, ranks, kGpu, false);
  options.hidden = std::min<std::int64_t>(options.hidden, 520);
  const Layer layer = random_layer(random, ranks, options);
  const Verdict exact = layer_is_exact(options, layer, kCpu);
  // Two groups that each may take the whole card could wait for each other's multiprocessors.
  static std::mutex card;
  const std::scoped_lock lock(card);
  return exact ? layer_is_exact(options, layer, kGpu) : exact;
}

}  // namespace sparsetile::test::stress
