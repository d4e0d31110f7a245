// The paged attention cases: each sequence's last tokens, causal, over shuffled pages.

#include <algorithm>
#include <cstring>

#include "array.h"
#include "bench/attention_check.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "sparsetile/attention.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kGroupHeads = 4;

enum Seed : std::uint8_t { kQuerySeed = 1, kKeySeed, kValueSeed, kPageSeed };

struct PagedShape {
  std::int64_t batch = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t heads = 32;
  std::int64_t head_dim = 128;
  std::int64_t page_size = 16;
  DType dtype = DType::kBFloat16;
  bool e4m3 = false;
  bool batch_invariant = false;

  std::int64_t kv_heads() const { return heads / kGroupHeads; }
  std::int64_t columns() const { return ceil_div(keys, page_size); }
  DType page_type() const { return e4m3 ? DType::kFloat8E4M3 : dtype; }
  Dims pool() const { return {batch * columns(), page_size, kv_heads(), head_dim}; }
};

class PagedAttention final : public Workload {
 public:
  PagedAttention(const PagedShape& shape, Device device)
      : shape_(shape),
        pages_(RandomStream(kPageSeed).permutation(shape.batch * shape.columns())),
        q_(shape.dtype, {shape.batch, shape.queries, shape.heads, shape.head_dim}, device),
        k_(shape.page_type(), shape.pool(), device),
        v_(shape.page_type(), shape.pool(), device),
        table_(DType::kInt32, {shape.batch, shape.columns()}, device),
        lengths_(DType::kInt32, {shape.batch}, device),
        out_(shape.dtype, q_.tensor().shape, device),
        lse_(DType::kFloat32, {shape.batch, shape.queries, shape.heads}, device),
        result_{out_.tensor(), lse_.tensor()},
        options_{.causal = true,
                 .kv_lengths = lengths_.tensor(),
                 .batch_invariant = shape.batch_invariant,
                 .block_table = table_.tensor()},
        workspace_(device, attention_workspace_bytes(q_.tensor(), k_.tensor(), v_.tensor(), result_,
                                                     options_)) {
    for (const auto& [array, seed] :
         {std::pair{&q_, kQuerySeed}, {&k_, kKeySeed}, {&v_, kValueSeed}}) {
      array->fill([dtype = array->tensor().dtype, stream = RandomStream(seed)](
                      std::int64_t first, std::int64_t count, void* target) {
        stream.normal(dtype, first, count, target);
      });
    }
    table_.fill([&](std::int64_t first, std::int64_t count, void* target) {
      std::memcpy(target, &pages_[first], count * sizeof(std::int32_t));
    });
    lengths_.fill([&](std::int64_t /*first*/, std::int64_t count, void* target) {
      std::fill_n(static_cast<std::int32_t*>(target), count, shape.keys);
    });
  }

  std::string shape() const override {
    return fmt::format(
        "batch {} x {} of {} tokens, {} query and {} key heads of {}, {}pages of {}, {}{}",
        shape_.batch, shape_.queries, shape_.keys, shape_.heads, shape_.kv_heads(), shape_.head_dim,
        shape_.e4m3 ? "e4m3 " : "", shape_.page_size, to_string(shape_.dtype),
        shape_.batch_invariant ? ", batch invariant" : "");
  }

  Work work() const override {
    const std::int64_t rows = shape_.batch * shape_.queries * shape_.heads;
    const double mean_keys = static_cast<double>(2 * shape_.keys - shape_.queries + 1) / 2;
    const std::int64_t cached = shape_.batch * shape_.keys * shape_.kv_heads();
    const std::int64_t bytes =
        2 * shape_.head_dim *
            (cached * size_of(shape_.page_type()) + rows * size_of(shape_.dtype)) +
        rows * size_of(DType::kFloat32);
    return {static_cast<double>(rows * 4 * shape_.head_dim) * mean_keys,
            static_cast<double>(bytes)};
  }

  Limit limit(const CardRates& rates) const override {
    const Work useful = work();
    return slower({useful.flops / rates.matmul_flops, "tensor cores"},
                  {useful.bytes / rates.read_bytes, "memory"});
  }

  void run(void* stream) const override {
    attention(q_.tensor(), k_.tensor(), v_.tensor(), result_, options_, workspace_.context(stream));
  }

  void poison_results() override {
    out_.poison();
    lse_.poison();
  }

  SpotCheck check() const override {
    return check_attention_rows(shape_.batch * shape_.queries, shape_.heads, shape_.dtype,
                                [this](std::int64_t row) { return read_row(row); });
  }

 private:
  /// Draws a row of an input again, which is quicker than reading scattered rows back.
  void append(Seed seed, DType dtype, std::int64_t row, std::vector<float>& target) const {
    const std::int64_t size = shape_.head_dim;
    std::vector<std::uint8_t> stored(size * size_of(dtype));
    RandomStream(seed).normal(dtype, row * size, size, stored.data());
    for (int i = 0; i < size; ++i) {
      target.push_back(dtype == DType::kFloat8E4M3 ? e4m3_to_float(stored[i])
                                                   : load_float(stored.data(), dtype, i));
    }
  }

  AttentionRow read_row(std::int64_t row) const {
    const std::int64_t token = row / shape_.heads;
    const std::int64_t sequence = token / shape_.queries;
    const std::int64_t position = shape_.keys - shape_.queries + token % shape_.queries;
    AttentionRow result;
    append(kQuerySeed, shape_.dtype, row, result.query);
    for (std::int64_t key = 0; key <= position; ++key) {
      const std::int64_t page = pages_[sequence * shape_.columns() + key / shape_.page_size];
      const std::int64_t slot = page * shape_.page_size + key % shape_.page_size;
      const std::int64_t index = slot * shape_.kv_heads() + row % shape_.heads / kGroupHeads;
      append(kKeySeed, shape_.page_type(), index, result.keys);
      append(kValueSeed, shape_.page_type(), index, result.values);
    }
    result.out = out_.read_floats(row * shape_.head_dim, shape_.head_dim);
    result.lse = lse_.read_floats(row, 1).front();
    return result;
  }

  PagedShape shape_;
  std::vector<std::int32_t> pages_;
  Array q_;
  Array k_;
  Array v_;
  Array table_;
  Array lengths_;
  Array out_;
  Array lse_;
  AttentionResult result_;
  AttentionOptions options_;
  Workspace workspace_;
};

Case paged_case(const std::string& name, const PagedShape& full, const PagedShape& reduced) {
  const auto make = [=](Device device, Size size, const Overrides& overrides) {
    PagedShape shape = size == Size::kFull ? full : reduced;
    shape.batch = overrides.batch.value_or(shape.batch);
    shape.keys = overrides.keys.value_or(shape.keys);
    shape.queries = overrides.queries.value_or(std::min(shape.queries, shape.keys));
    shape.heads = overrides.heads.value_or(shape.heads);
    shape.head_dim = overrides.head_dim.value_or(shape.head_dim);
    shape.page_size = overrides.page_size.value_or(shape.page_size);
    shape.dtype = overrides.dtype.value_or(shape.dtype);
    shape.e4m3 = overrides.e4m3;
    shape.batch_invariant = overrides.batch_invariant;
    if (shape.queries > shape.keys) {
      fail(name, "there are {} queries, expected at most the {} keys", shape.queries, shape.keys);
    }
    if (shape.heads % kGroupHeads != 0) {
      fail(name, "--heads is {}, expected a multiple of {}", shape.heads, kGroupHeads);
    }
    if (shape.pool()[0] > INT32_MAX) {
      fail(name, "there are {} pages, expected at most {}", shape.pool()[0], INT32_MAX);
    }
    return std::make_unique<PagedAttention>(shape, device);
  };
  return {name, make};
}

}  // namespace

std::vector<Case> paged_cases() {
  return {paged_case("paged-decode", {64, 1, 4096}, {8, 1, 4096}),
          paged_case("paged-draft", {64, 4, 4096}, {8, 4, 4096}),
          paged_case("paged-long", {1, 1, 32768}, {1, 1, 32768}),
          paged_case("paged-prefill", {4, 2048, 8192}, {1, 512, 8192, 8})};
}

}  // namespace sparsetile::cli
