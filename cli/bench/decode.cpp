// The MLA decode cases, over shuffled pages: sparse_mla by slot on an fp8_v32 cache, and dense_mla
// on a plain one.

#include <algorithm>
#include <cmath>

#include "array.h"
#include "bench/attention_check.h"
#include "bench/picks.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "pages/kernels/formats.h"
#include "sparsetile/mla.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kHeadDim = 576;
constexpr std::int64_t kValueDim = 512;
constexpr std::int64_t kPageSize = 64;
constexpr std::int64_t kSparseTokens = 32768;
constexpr std::int64_t kDenseTokens = 4096;
constexpr std::int64_t kPicks = 2048;
constexpr std::int64_t kReducedBatch = 8;
constexpr std::int64_t kMaxSlots = std::int64_t{1} << 30;
/// The cache repeats this many random tokens. A prime, so that a wrong slot holds other numbers.
constexpr std::int64_t kDistinctTokens = 4099;

enum Seed : std::uint8_t { kQuerySeed = 1, kKeySeed, kPageSeed, kPickSeed };

struct DecodeShape {
  std::int64_t batch = 0;
  std::int64_t steps = 0;
  std::int64_t heads = 0;
  bool dense = false;
  std::int64_t tokens = 0;
  std::int64_t picks = 0;
  DType dtype = DType::kBFloat16;
  bool batch_invariant = false;

  std::int64_t sequence_pages() const { return ceil_div(tokens, kPageSize); }
  std::int64_t pages() const { return batch * sequence_pages(); }
  std::int64_t token_bytes() const {
    return dense ? kHeadDim * size_of(dtype) : pages::kFp8V32.token_bytes();
  }
  /// The tokens that a query at this step takes.
  std::int64_t keys(std::int64_t step) const {
    const std::int64_t visible = tokens - (steps - 1 - step);
    return dense ? visible : std::min(visible, picks);
  }
};

std::vector<float> normal_floats(Seed seed, DType dtype, std::int64_t first, std::int64_t count) {
  std::vector<std::byte> stored(count * size_of(dtype));
  RandomStream(seed).normal(dtype, first, count, stored.data());
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = load_float(stored.data(), dtype, i);
  return values;
}

void fill_normal(Array& array, Seed seed) {
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    RandomStream(seed).normal(array.tensor().dtype, first, count, target);
  });
}

template <class Value>
Array integers(const Dims& shape, Device device, const Value& value_at) {
  Array array(DType::kInt32, shape, device);
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<std::int32_t*>(target)[i] = static_cast<std::int32_t>(value_at(first + i));
    }
  });
  return array;
}

/// Makes a token what an fp8_v32 cache gives back for it.
void pass_through_fp8(float* token) {
  constexpr pages::Fp8Format kFormat = pages::kFp8V32;
  for (float* group = token; group < token + kFormat.quantised; group += kFormat.group) {
    double amax = 0;
    for (int i = 0; i < kFormat.group; ++i) amax = std::max<double>(amax, std::abs(group[i]));
    const auto scale =
        static_cast<float>(std::exp2(std::ceil(std::log2(std::max(amax / kE4m3Max, 1e-4)))));
    for (int i = 0; i < kFormat.group; ++i) {
      group[i] = e4m3_to_float(float_to_e4m3(group[i] / scale)) * scale;
    }
  }
}

/// Slot `s` holds token `s % kDistinctTokens`.
class Cache {
 public:
  Cache(const DecodeShape& shape, Device device)
      : data_(shape.dense ? shape.dtype : DType::kUInt8,
              {shape.pages(), kPageSize, shape.dense ? kHeadDim : shape.token_bytes()}, device),
        pages_{data_.tensor(), shape.dense ? PageFormat::kPlain : PageFormat::kFp8V32} {
    const DType dtype = shape.dense ? shape.dtype : DType::kBFloat16;
    const std::int64_t slots = shape.pages() * kPageSize;
    const std::int64_t tokens = std::min(slots, kDistinctTokens);
    Array distinct(dtype, {1, tokens, kHeadDim}, device);
    fill_normal(distinct, kKeySeed);
    Tensor repeated = distinct.tensor();
    repeated.shape[0] = ceil_div(slots, tokens);
    repeated.strides[0] = 0;
    const Array all = integers(leading(repeated.shape), device,
                               [&](std::int64_t slot) { return slot < slots ? slot : -1; });
    write_pages(pages_, all.tensor(), repeated);
    if (device.type != DeviceType::kCpu) gpu::synchronize(device.index);

    values_ = normal_floats(kKeySeed, dtype, 0, tokens * kHeadDim);
    for (std::int64_t token = 0; !shape.dense && token < tokens; ++token) {
      pass_through_fp8(&values_[token * kHeadDim]);
    }
  }

  const Pages& pages() const { return pages_; }

  std::span<const float> token(std::int64_t slot) const {
    return std::span(values_).subspan(slot % kDistinctTokens * kHeadDim, kHeadDim);
  }

 private:
  Array data_;
  Pages pages_;
  std::vector<float> values_;
};

class Decode final : public Workload {
 public:
  Decode(const DecodeShape& shape, Device device)
      : shape_(shape),
        cache_(shape, device),
        table_(RandomStream(kPageSeed).permutation(shape.pages())),
        lists_(picked_slots()),
        q_(shape.dtype, {shape.batch, shape.steps, shape.heads, kHeadDim}, device),
        indices_(integers({shape.batch, shape.steps, shape.picks}, device,
                          [&](std::int64_t i) { return lists_[i]; })),
        block_table_(integers({shape.batch, shape.sequence_pages()}, device,
                              [&](std::int64_t i) { return table_[i]; })),
        kv_lengths_(integers({shape.batch}, device, [&](std::int64_t) { return shape.tokens; })),
        out_(shape.dtype, {shape.batch, shape.steps, shape.heads, kValueDim}, device),
        lse_(DType::kFloat32, {shape.batch, shape.steps, shape.heads}, device),
        result_{out_.tensor(), lse_.tensor()},
        workspace_(device, workspace_bytes()) {
    fill_normal(q_, kQuerySeed);
  }

  std::string shape() const override {
    return fmt::format("{} x {} queries, {} heads, {} {} {}tokens, {}{}", shape_.batch,
                       shape_.steps, shape_.heads,
                       shape_.dense ? "all" : fmt::format("top {} of", shape_.picks), shape_.tokens,
                       shape_.dense ? "" : "fp8_v32 ", to_string(shape_.dtype),
                       shape_.batch_invariant ? ", batch invariant" : "");
  }

  Work work() const override {
    const std::int64_t head_bytes = (kHeadDim + kValueDim) * size_of(shape_.dtype) + sizeof(float);
    const std::int64_t query_bytes =
        shape_.heads * head_bytes + shape_.picks * sizeof(std::int32_t);
    return {2 * pairs() * shape_.heads * (kHeadDim + kValueDim),
            pairs() * shape_.token_bytes() + 1.0 * shape_.batch * shape_.steps * query_bytes};
  }

  Limit limit(const CardRates& rates) const override {
    return slower({work().flops / rates.matmul_flops, "tensor cores"},
                  {pairs() * shape_.token_bytes() / rates.read_bytes, "memory"});
  }

  void run(void* stream) const override {
    if (shape_.dense) {
      dense_mla(q_.tensor(), cache_.pages(), block_table_.tensor(), kv_lengths_.tensor(), result_,
                {.batch_invariant = shape_.batch_invariant}, workspace_.context(stream));
    } else {
      sparse_mla(q_.tensor(), cache_.pages(), indices_.tensor(), result_,
                 {.batch_invariant = shape_.batch_invariant}, workspace_.context(stream));
    }
  }

  void poison_results() override {
    out_.poison();
    lse_.poison();
  }

  SpotCheck check() const override {
    return check_attention_rows(shape_.batch * shape_.steps, shape_.heads, shape_.dtype,
                                [this](std::int64_t row) { return read_row(row); });
  }

 private:
  std::size_t workspace_bytes() const {
    if (shape_.dense) {
      return dense_mla_workspace_bytes(q_.tensor(), cache_.pages(), block_table_.tensor(),
                                       kv_lengths_.tensor(), result_,
                                       {.batch_invariant = shape_.batch_invariant});
    }
    return sparse_mla_workspace_bytes(q_.tensor(), cache_.pages(), indices_.tensor(), result_,
                                      {.batch_invariant = shape_.batch_invariant});
  }

  std::int32_t slot_of(std::int64_t sequence, std::int64_t position) const {
    const std::int64_t page = table_[sequence * shape_.sequence_pages() + position / kPageSize];
    return static_cast<std::int32_t>(page * kPageSize + position % kPageSize);
  }

  std::vector<std::int32_t> picked_slots() const {
    std::vector<std::int32_t> slots;
    const PickShape picks{.queries = shape_.steps, .keys = shape_.tokens, .picks = shape_.picks};
    for (std::int64_t sequence = 0; !shape_.dense && sequence < shape_.batch; ++sequence) {
      for (const std::int32_t position :
           make_picks(picks, 0, RandomStream(kPickSeed).bits(sequence))) {
        slots.push_back(position < 0 ? -1 : slot_of(sequence, position));
      }
    }
    return slots;
  }

  double pairs() const {
    double count = 0;
    for (std::int64_t step = 0; step < shape_.steps; ++step) count += shape_.keys(step);
    return count * shape_.batch;
  }

  AttentionRow read_row(std::int64_t row) const {
    const std::int64_t query = row / shape_.heads;
    AttentionRow result;
    result.query = normal_floats(kQuerySeed, shape_.dtype, row * kHeadDim, kHeadDim);
    const std::int64_t keys = shape_.keys(query % shape_.steps);
    result.keys.reserve(keys * kHeadDim);
    for (std::int64_t key = 0; key < keys; ++key) {
      const auto token = cache_.token(shape_.dense ? slot_of(query / shape_.steps, key)
                                                   : lists_[query * shape_.picks + key]);
      result.keys.insert(result.keys.end(), token.begin(), token.end());
    }
    result.out = out_.read_floats(row * kValueDim, kValueDim);
    result.lse = lse_.read_floats(row, 1).front();
    return result;
  }

  DecodeShape shape_;
  Cache cache_;
  std::vector<std::int32_t> table_;
  std::vector<std::int32_t> lists_;
  Array q_;
  Array indices_;
  Array block_table_;
  Array kv_lengths_;
  Array out_;
  Array lse_;
  SparseMlaResult result_;
  Workspace workspace_;
};

Case decode_case(const std::string& name, const DecodeShape& full) {
  const auto make = [=](Device device, Size size, const Overrides& overrides) {
    DecodeShape shape = full;
    if (size == Size::kReduced) shape.batch = std::min(shape.batch, kReducedBatch);
    shape.batch = overrides.queries.value_or(shape.batch);
    shape.heads = overrides.heads.value_or(shape.heads);
    shape.tokens =
        std::max(overrides.keys.value_or(shape.dense ? kDenseTokens : kSparseTokens), shape.steps);
    shape.picks = shape.dense ? 0 : overrides.picks.value_or(kPicks);
    shape.dtype = overrides.dtype.value_or(DType::kBFloat16);
    shape.batch_invariant = overrides.batch_invariant;
    if (shape.batch > kMaxSlots / kPageSize / shape.sequence_pages()) {
      fail(name, "the cache has {} sequences of {} tokens, expected at most {} tokens in all",
           shape.batch, shape.tokens, kMaxSlots);
    }
    return std::make_unique<Decode>(shape, device);
  };
  return {name, make};
}

}  // namespace

std::vector<Case> decode_cases() {
  return {decode_case("decode-b1", {.batch = 1, .steps = 1, .heads = 128}),
          decode_case("decode-b32", {.batch = 32, .steps = 1, .heads = 128}),
          decode_case("decode-b128", {.batch = 128, .steps = 2, .heads = 128}),
          decode_case("decode-h16-b8", {.batch = 8, .steps = 1, .heads = 16}),
          decode_case("decode-h16-b128", {.batch = 128, .steps = 2, .heads = 16}),
          decode_case("dense-mla-h16", {.batch = 128, .steps = 1, .heads = 16, .dense = true}),
          decode_case("dense-mla-h128", {.batch = 128, .steps = 1, .heads = 128, .dense = true})};
}

}  // namespace sparsetile::cli
