// The sparse MLA prefill cases: the last queries of one causal sequence, with one KV group.

#include <algorithm>

#include "array.h"
#include "bench/attention_check.h"
#include "bench/picks.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/errors.h"
#include "core/half.h"
#include "core/tensor.h"
#include "sparsetile/mla.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kHeadDim = 576;
constexpr std::int64_t kValueDim = 512;
constexpr std::int64_t kQueries = 4096;
constexpr std::int64_t kPicks = 2048;
/// Queries times heads at the reduced size.
constexpr std::int64_t kReducedRows = 8192;

enum Seed : std::uint8_t { kQuerySeed = 1, kKeySeed, kPickSeed };

struct PrefillShape : PickShape {
  std::int64_t heads = 0;
  double common_variance = 0;
  DType dtype = DType::kBFloat16;
  bool batch_invariant = false;
};

class Prefill final : public Workload {
 public:
  Prefill(const PrefillShape& shape, Device device)
      : shape_(shape),
        q_(shape.dtype, {shape.queries, shape.heads, kHeadDim}, device),
        kv_(shape.dtype, {shape.keys, 1, kHeadDim}, device),
        indices_(DType::kInt32, {shape.queries, 1, shape.picks}, device),
        out_(shape.dtype, {shape.queries, shape.heads, kValueDim}, device),
        lse_(DType::kFloat32, {shape.queries, shape.heads}, device),
        result_{out_.tensor(), lse_.tensor()},
        options_{.value_dim = kValueDim, .causal = true, .batch_invariant = shape.batch_invariant},
        workspace_(device, sparse_mla_workspace_bytes(q_.tensor(), kv_.tensor(), indices_.tensor(),
                                                      result_, options_)),
        lists_(make_picks(shape, shape.common_variance, kPickSeed)) {
    fill_normal(q_, kQuerySeed);
    fill_normal(kv_, kKeySeed);
    indices_.fill([&](std::int64_t first, std::int64_t count, void* target) {
      std::copy_n(&lists_[first], count, static_cast<std::int32_t*>(target));
    });
  }

  std::string shape() const override {
    return fmt::format("{} queries, {} heads, top {} of {} keys, {}{}", shape_.queries,
                       shape_.heads, shape_.picks, shape_.keys, to_string(shape_.dtype),
                       shape_.batch_invariant ? ", batch invariant" : "");
  }

  Work work() const override {
    return {pairs(shape_.picks) * pair_flops(), pairs(shape_.picks) * key_bytes() + query_bytes()};
  }

  Limit limit(const CardRates& rates) const override {
    Limit sparse{work().flops / rates.matmul_flops, "tensor cores"};
    // Neighbours that pick alike can share a gather, so its rate does not bound them.
    if (shape_.common_variance == 0) {
      const double rate = rates.gather_rate(shape_.keys * key_bytes());
      sparse = slower(sparse, {pairs(shape_.picks) * key_bytes() / rate, "gather"});
    }
    const Limit dense{pairs(shape_.keys) * pair_flops() / rates.matmul_flops, "masked dense"};
    return slower(faster(sparse, dense), {query_bytes() / rates.copied_bytes, "memory"});
  }

  void run(void* stream) const override {
    sparse_mla(q_.tensor(), kv_.tensor(), indices_.tensor(), result_, options_,
               workspace_.context(stream));
  }

  void poison_results() override {
    out_.poison();
    lse_.poison();
  }

  SpotCheck check() const override {
    return check_attention_rows(shape_.queries, shape_.heads, shape_.dtype,
                                [this](std::int64_t row) { return read_row(row); });
  }

 private:
  void fill_normal(Array& array, Seed seed) const {
    array.fill([&](std::int64_t first, std::int64_t count, void* target) {
      RandomStream(seed).normal(shape_.dtype, first, count, target);
    });
  }

  /// The (query, key) pairs when each query takes at most `most` keys.
  double pairs(std::int64_t most) const {
    std::int64_t count = 0;
    for (std::int64_t query = 0; query < shape_.queries; ++query) {
      count += std::min(most, shape_.visible_keys(query));
    }
    return static_cast<double>(count);
  }

  double pair_flops() const { return 2.0 * shape_.heads * (kHeadDim + kValueDim); }
  std::int64_t key_bytes() const { return kHeadDim * size_of(shape_.dtype); }

  /// The bytes of `q`, `indices`, `out` and `lse`.
  double query_bytes() const {
    const std::int64_t row = (kHeadDim + kValueDim) * size_of(shape_.dtype) + sizeof(float);
    return static_cast<double>(shape_.queries) *
           (shape_.heads * row + shape_.picks * sizeof(std::int32_t));
  }

  /// The inputs are drawn again, which is quicker than reading scattered rows back.
  AttentionRow read_row(std::int64_t row) const {
    std::vector<std::byte> stored(key_bytes());
    const auto append_input = [&](Seed seed, std::int64_t index, std::vector<float>& target) {
      RandomStream(seed).normal(shape_.dtype, index * kHeadDim, kHeadDim, stored.data());
      for (int i = 0; i < kHeadDim; ++i)
        target.push_back(load_float(stored.data(), shape_.dtype, i));
    };
    AttentionRow result;
    append_input(kQuerySeed, row, result.query);
    result.keys.reserve(std::min(shape_.picks, shape_.keys) * kHeadDim);
    for (const std::int32_t key :
         std::span(lists_).subspan(row / shape_.heads * shape_.picks, shape_.picks)) {
      if (key >= 0) append_input(kKeySeed, key, result.keys);
    }
    result.out = out_.read_floats(row * kValueDim, kValueDim);
    result.lse = lse_.read_floats(row, 1).front();
    return result;
  }

  PrefillShape shape_;
  Array q_;
  Array kv_;
  Array indices_;
  Array out_;
  Array lse_;
  SparseMlaResult result_;
  SparseMlaOptions options_;
  Workspace workspace_;
  std::vector<std::int32_t> lists_;
};

Case prefill_case(const std::string& name, std::int64_t heads, std::int64_t keys,
                  double common_variance = 0) {
  const auto make = [=](Device device, Size size, const Overrides& overrides) {
    PrefillShape shape;
    shape.heads = overrides.heads.value_or(heads);
    shape.keys = overrides.keys.value_or(std::max(keys, overrides.queries.value_or(0)));
    const std::int64_t queries =
        size == Size::kFull ? kQueries : std::min(kQueries, kReducedRows / shape.heads);
    shape.queries = overrides.queries.value_or(std::min(queries, shape.keys));
    shape.picks = overrides.picks.value_or(kPicks);
    shape.common_variance = common_variance;
    shape.dtype = overrides.dtype.value_or(DType::kBFloat16);
    shape.batch_invariant = overrides.batch_invariant;
    if (shape.queries > shape.keys) {
      fail(name, "--queries is {}, expected at most the {} keys of the causal sequence",
           shape.queries, shape.keys);
    }
    return std::make_unique<Prefill>(shape, device);
  };
  return {name, make};
}

}  // namespace

std::vector<Case> prefill_cases() {
  return {prefill_case("prefill-main", 16, 4096),
          prefill_case("prefill-h16", 16, 32768),
          prefill_case("prefill-h16-shared", 16, 32768, 0.9),
          prefill_case("prefill-h64", 64, 32768),
          prefill_case("prefill-h128", 128, 32768),
          prefill_case("prefill-h128-long", 128, 131072)};
}

}  // namespace sparsetile::cli
