// The operations that attend, and their masks.

#include <array>

#include "attention/call.h"
#include "attention/functions.h"
#include "gpu/launch.h"
#include "kv_cache/trial.h"
#include "mask/blocks.h"
#include "mla/paged_call.h"
#include "stress/calls.h"
#include "support/kernel_variants.h"
#include "support/stream.h"

namespace sparsetile::test::stress {
namespace {

template <class List>
auto one_of(const List& list, Random& random) {
  return list[random.between(0, std::ssize(list) - 1)];
}

/// What the CPU gave, set aside while the same call runs on the GPU.
struct Attended {
  Array out, lse, max_logits;
};

Array copy_of(const Array& array) {
  Array copy(array.dtype(), array.shape(), Layout::kContiguous);
  for (std::int64_t row = 0; row < array.rows(); ++row) copy.set_row(row, array.row(row));
  return copy;
}

/// The accuracy rule allows more than two ulps where the plain formula errs. Only the float64
/// reference can tell how much, and it is slow, so it judges only the calls that need it.
template <class AnyCall, class Results>
Verdict attends_alike(AnyCall& call, Results& results, const Array* max_logits = nullptr) {
  call.run(kCpu);
  const Attended cpu{copy_of(results.out), copy_of(results.lse),
                     max_logits ? copy_of(*max_logits) : Array()};
  call.run(kGpu);
  Verdict close = have_close_values(results.out, cpu.out);
  if (close) close = have_close_logarithms(results.lse, cpu.lse);
  if (close && max_logits) close = have_close_logarithms(*max_logits, cpu.max_logits);
  if (close) return close;
  results.check_every_row = true;
  if (Verdict right = matches_reference(call); !right) return right << "\n" << close.message();
  call.run(kCpu);
  return matches_reference(call) << "\n(on the CPU) " << close.message();
}

Verdict mla_is_alike(auto& call, Call& results) {
  return attends_alike(call, results, results.spec.max_logits ? &results.max_logits : nullptr);
}

Verdict attention_is_alike(const attn::Key& key, std::uint64_t seed) {
  attn::Call call(attn::random_case(key, seed));
  return attends_alike(call, call) << "\n" << to_string(call.spec);
}

/// Enough queries to fill the card, so that neighbours share their gathers.
void crowd(Case& spec, Random& random) {
  spec.batch = spec.groups = 1;
  spec.queries = gpu::device_facts(0).multiprocessors * tile_queries(spec) + random.between(1, 9);
  spec.pattern = random.pick({Picks::kOverlapping, Picks::kMixed});
  spec.picks = random.between(40, 100);
  spec.keys = spec.queries + random.between(spec.picks, 1000);
}

}  // namespace

Verdict try_sparse_mla(std::uint64_t seed) {
  Random random(seed);
  Case spec = random_case(one_of(kMlaVariants, random), random.bits());
  if (random.one_in(20) && tile_queries(spec) > 1) crowd(spec, random);
  Call call(spec);
  return mla_is_alike(call, call);
}

Verdict try_paged_mla(std::uint64_t seed) {
  Random random(seed);
  const mla::Variant variant = one_of(kPagedVariants, random);
  const Addressing addressing = random.pick({Addressing::kSlots, Addressing::kTable});
  PagedCall call(random_paged_case(variant, addressing, random.bits()));
  return mla_is_alike(call, call.queries);
}

Verdict try_dense_mla(std::uint64_t seed) {
  Random random(seed);
  mla::Variant variant;
  do {  // It has one source.
    variant = one_of(kPagedVariants, random);
  } while (variant.format != variant.extra_format);
  PagedCall call(random_paged_case(variant, Addressing::kDense, random.bits()));
  return mla_is_alike(call, call.queries);
}

Verdict try_attention(std::uint64_t seed) {
  Random random(seed);
  return attention_is_alike(one_of(attn::kKeys, random), seed);
}

Verdict try_paged_attention(std::uint64_t seed) {
  Random random(seed);
  return attention_is_alike(one_of(attn::kPagedKeys, random), seed);
}

Verdict try_block_mask(std::uint64_t seed) {
  Random random(seed);
  const auto side = [&] { return std::int64_t{16} << random.between(0, 4); };
  const MaskShape shape{random.between(1, 2),
                        random.between(1, 2),
                        random.between(0, 300),
                        random.between(0, random.pick({100, 1200})),
                        {side(), side()}};
  Array documents(DType::kInt32, {shape.batch, shape.keys + 1}, result_layout(random));
  for (std::int64_t i = 0, id = 0; i < documents.size(); ++i) {
    if (random.one_in(170)) id = random.between(-2, 2);
    documents.set_integer(i, id);
  }
  Array gaps(DType::kInt64, {shape.heads}, Layout::kContiguous);
  for (std::int64_t h = 0; h < shape.heads; ++h) gaps.set_integer(h, random.between(0, 7));
  const std::int64_t prefix = random.pick({0, 5, 140});
  QueryOffset q_offset;
  if (random.one_in(2)) q_offset = random.between(-20, shape.keys);
  const auto kinds_on = [&](Device device) {
    const MaskFunction function =
        attn::mask_function(documents.on(device), gaps.on(device), prefix);
    const PlainArray lists = PlainArray::lists(shape, device);
    return kinds_of(block_mask(function, shape, lists.tensor(), q_offset, {thread_stream}));
  };
  const Kinds expected = kinds_on(kCpu);
  return Verdict(kinds_on(kGpu) == expected) << "the blocks differ from the CPU's";
}

// A trial holds every result to the accuracy rule by itself, and its seed decides the same
// operations on both back ends.
Verdict try_kv_cache(std::uint64_t seed) {
  constexpr int kOperations = 10;
  constexpr std::array<kv::Setting, 3> kSettings{{
      {.longest_step = 20, .odd_pages = true},
      {.dtype = DType::kFloat16, .head_dim = 64, .value_dim = 64, .e4m3 = true, .longest_step = 20},
      {.inline_rope = true, .longest_step = 12},
  }};
  Random random(seed);
  const kv::Setting setting = one_of(kSettings, random);
  kv::Trial gpu(setting, kGpu, seed);
  kv::Trial cpu(setting, kCpu, seed);
  for (int i = 0; i < kOperations; ++i) {
    gpu.random_operation();
    cpu.random_operation();
    if (gpu.cache().free_pages() == cpu.cache().free_pages()) continue;
    return testing::AssertionFailure() << "the free pages differ after operation " << i;
  }
  gpu.finish();
  cpu.finish();
  return testing::AssertionSuccess();
}

}  // namespace sparsetile::test::stress
