// The block-sparse attention cases: self-attention with grouped heads under a prebuilt mask.

#include "sparsetile/attention.h"

#include <algorithm>
#include <array>

#include "array.h"
#include "bench/attention_check.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/half.h"
#include "core/tensor.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kTokens = 8192;
constexpr std::int64_t kGroupHeads = 4;
constexpr std::int64_t kBlock = 128;
// At kTokens tokens; other lengths scale them.
constexpr std::int64_t kWindow = 1024;
constexpr std::int64_t kPrefix = 2048;
constexpr std::array<std::int64_t, 7> kDocuments{3000, 200, 1500, 77, 900, 2048, 467};
/// The random mask takes one block in this many.
constexpr std::uint32_t kRandomOdds = 10;

enum Seed : std::uint8_t { kQuerySeed = 1, kKeySeed, kValueSeed, kBlockSeed };
enum class Pattern : std::uint8_t { kFull, kCausal, kWindow, kDocument, kPrefix, kRandom };

struct AttentionShape {
  Pattern pattern = Pattern::kFull;
  std::int64_t batch = 2;
  std::int64_t tokens = kTokens;
  std::int64_t heads = 32;
  std::int64_t head_dim = 128;
  std::int64_t value_dim = 128;
  DType dtype = DType::kBFloat16;
  bool batch_invariant = false;

  std::int64_t kv_heads() const { return heads / kGroupHeads; }
  std::int64_t blocks() const { return ceil_div(tokens, kBlock); }
  std::int64_t scaled(std::int64_t length) const { return ceil_div(length * tokens, kTokens); }

  std::int64_t document_start(std::int64_t token) const {
    std::int64_t start = 0;
    for (const std::int64_t length : kDocuments) {
      if (scaled(start + length) > token) break;
      start += length;
    }
    return scaled(start);
  }

  bool has_block(std::int64_t head, std::int64_t row, std::int64_t column) const {
    const std::int64_t block = (head * blocks() + row) * blocks() + column;
    return row == column || RandomStream(kBlockSeed).below(kRandomOdds, block) == 0;
  }

  /// Calls `visit(first, end)` for each run of keys that a query sees. The library has no part in
  /// it, so that it can check the library.
  template <class Visit>
  void visible_runs(std::int64_t head, std::int64_t query, Visit visit) const {
    switch (pattern) {
      case Pattern::kFull:
        return visit(0, tokens);
      case Pattern::kCausal:
        return visit(0, query + 1);
      case Pattern::kWindow:
        return visit(std::max<std::int64_t>(query + 1 - scaled(kWindow), 0), query + 1);
      case Pattern::kDocument:
        return visit(document_start(query), query + 1);
      case Pattern::kPrefix:
        return visit(0, std::max(query + 1, scaled(kPrefix)));
      case Pattern::kRandom:
        for (std::int64_t column = 0; column < blocks(); ++column) {
          if (!has_block(head, query / kBlock, column)) continue;
          visit(column * kBlock, std::min((column + 1) * kBlock, tokens));
        }
    }
  }

  /// The visible (query, key) pairs of all sequences and heads.
  double pairs() const {
    const std::int64_t masks = pattern == Pattern::kRandom ? heads : 1;
    std::int64_t count = 0;
    for (std::int64_t row = 0; row < masks * tokens; ++row) {
      visible_runs(row / tokens, row % tokens,
                   [&](std::int64_t first, std::int64_t end) { count += end - first; });
    }
    return static_cast<double>(count * batch * heads) / static_cast<double>(masks);
  }
};

/// A case's BlockMask, with the memory that it refers to.
class OwnedMask {
 public:
  OwnedMask(const AttentionShape& shape, Device device)
      : shape_{.heads = shape.pattern == Pattern::kRandom ? shape.heads : 1,
               .queries = shape.tokens,
               .keys = shape.tokens,
               .block = {kBlock, kBlock}},
        lists_(DType::kInt32, {block_mask_words(shape_)}, device),
        table_(make_table(shape, device)),
        mask_(build(shape)) {}

  const BlockMask& mask() const { return mask_; }

 private:
  /// The random mask's blocks, or else an id of each token's document.
  static Array make_table(const AttentionShape& shape, Device device) {
    const std::int64_t side = shape.blocks();
    const bool random = shape.pattern == Pattern::kRandom;
    Array table = random ? Array(DType::kBool, {1, shape.heads, side, side}, device)
                         : Array(DType::kInt32, {shape.tokens}, device);
    table.fill([&](std::int64_t first, std::int64_t count, void* target) {
      for (std::int64_t i = 0, at = first; i < count; ++i, ++at) {
        if (random) {
          static_cast<bool*>(target)[i] =
              shape.has_block(at / side / side, at / side % side, at % side);
        } else {
          static_cast<std::int32_t*>(target)[i] =
              static_cast<std::int32_t>(shape.document_start(at));
        }
      }
    });
    return table;
  }

  MaskFunction function(const AttentionShape& shape) const {
    switch (shape.pattern) {
      case Pattern::kWindow:
        return masks::sliding_window(shape.scaled(kWindow));
      case Pattern::kDocument:
        return masks::causal() & masks::document(table_.tensor());
      case Pattern::kPrefix:
        return masks::causal() | masks::prefix(shape.scaled(kPrefix));
      default:
        return masks::causal();
    }
  }

  BlockMask build(const AttentionShape& shape) const {
    return shape.pattern == Pattern::kRandom
               ? block_mask_from_blocks(table_.tensor(), shape_, lists_.tensor())
               : block_mask(function(shape), shape_, lists_.tensor());
  }

  MaskShape shape_;
  Array lists_;
  Array table_;
  BlockMask mask_;
};

class Attention final : public Workload {
 public:
  Attention(const AttentionShape& shape, Device device)
      : shape_(shape),
        q_(shape.dtype, {shape.batch, shape.tokens, shape.heads, shape.head_dim}, device),
        k_(shape.dtype, {shape.batch, shape.tokens, shape.kv_heads(), shape.head_dim}, device),
        v_(shape.dtype, {shape.batch, shape.tokens, shape.kv_heads(), shape.value_dim}, device),
        out_(shape.dtype, {shape.batch, shape.tokens, shape.heads, shape.value_dim}, device),
        lse_(DType::kFloat32, {shape.batch, shape.tokens, shape.heads}, device),
        result_{out_.tensor(), lse_.tensor()},
        options_{.batch_invariant = shape.batch_invariant} {
    if (shape.pattern != Pattern::kFull) options_.mask = mask_.emplace(shape, device).mask();
    workspace_ = Workspace(device, attention_workspace_bytes(q_.tensor(), k_.tensor(), v_.tensor(),
                                                             result_, options_));
    fill_normal(q_, kQuerySeed);
    fill_normal(k_, kKeySeed);
    fill_normal(v_, kValueSeed);
  }

  std::string shape() const override {
    return fmt::format("batch {}, {} tokens, {} query and {} key heads of {}, {}{}", shape_.batch,
                       shape_.tokens, shape_.heads, shape_.kv_heads(), shape_.head_dim,
                       to_string(shape_.dtype), shape_.batch_invariant ? ", batch invariant" : "");
  }

  Work work() const override {
    const std::int64_t columns = shape_.head_dim + shape_.value_dim;
    const std::int64_t token_bytes =
        (shape_.heads + shape_.kv_heads()) * columns * size_of(shape_.dtype) +
        shape_.heads * size_of(DType::kFloat32);
    return {shape_.pairs() * 2 * static_cast<double>(columns),
            static_cast<double>(shape_.batch * shape_.tokens * token_bytes)};
  }

  Limit limit(const CardRates& rates) const override {
    const Work useful = work();
    return slower({useful.flops / rates.matmul_flops, "tensor cores"},
                  {useful.bytes / rates.copied_bytes, "memory"});
  }

  void run(void* stream) const override {
    attention(q_.tensor(), k_.tensor(), v_.tensor(), result_, options_, workspace_.context(stream));
  }

  void poison_results() override {
    out_.poison();
    lse_.poison();
  }

  SpotCheck check() const override {
    return check_attention_rows(shape_.batch * shape_.tokens, shape_.heads, shape_.dtype,
                                [this](std::int64_t row) { return read_row(row); });
  }

 private:
  void fill_normal(Array& array, Seed seed) const {
    array.fill([&](std::int64_t first, std::int64_t count, void* target) {
      RandomStream(seed).normal(shape_.dtype, first, count, target);
    });
  }

  /// The inputs are drawn again, which is quicker than reading scattered rows back.
  AttentionRow read_row(std::int64_t row) const {
    const std::int64_t head = row % shape_.heads;
    const std::int64_t token = row / shape_.heads;
    const std::int64_t query = token % shape_.tokens;
    std::vector<float> stored(std::max(shape_.head_dim, shape_.value_dim));
    const auto append = [&](Seed seed, std::int64_t index, std::int64_t size, auto& target) {
      RandomStream(seed).normal(shape_.dtype, index * size, size, stored.data());
      for (int i = 0; i < size; ++i) target.push_back(load_float(stored.data(), shape_.dtype, i));
    };
    AttentionRow result;
    append(kQuerySeed, row, shape_.head_dim, result.query);
    shape_.visible_runs(head, query, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t key = first; key < end; ++key) {
        const std::int64_t index = (token - query + key) * shape_.kv_heads() + head / kGroupHeads;
        append(kKeySeed, index, shape_.head_dim, result.keys);
        append(kValueSeed, index, shape_.value_dim, result.values);
      }
    });
    result.out = out_.read_floats(row * shape_.value_dim, shape_.value_dim);
    result.lse = lse_.read_floats(row, 1).front();
    return result;
  }

  AttentionShape shape_;
  Array q_;
  Array k_;
  Array v_;
  Array out_;
  Array lse_;
  AttentionResult result_;
  std::optional<OwnedMask> mask_;
  AttentionOptions options_;
  Workspace workspace_;
};

Case attention_case(const std::string& name, Pattern pattern) {
  const auto make = [=](Device device, Size size, const Overrides& overrides) {
    AttentionShape shape{.pattern = pattern};
    if (size == Size::kReduced) {
      shape.batch = 1;
      shape.tokens = kTokens / 2;
      shape.heads = kGroupHeads;
    }
    shape.tokens = overrides.queries.value_or(overrides.keys.value_or(shape.tokens));
    shape.heads = overrides.heads.value_or(shape.heads);
    shape.head_dim = shape.value_dim = overrides.head_dim.value_or(shape.head_dim);
    shape.dtype = overrides.dtype.value_or(shape.dtype);
    shape.batch_invariant = overrides.batch_invariant;
    if (overrides.keys.value_or(shape.tokens) != shape.tokens) {
      fail(name, "--keys is {}, expected as many as the {} queries", *overrides.keys, shape.tokens);
    }
    if (shape.heads % kGroupHeads != 0) {
      fail(name, "--heads is {}, expected a multiple of {}", shape.heads, kGroupHeads);
    }
    return std::make_unique<Attention>(shape, device);
  };
  return {name, make};
}

}  // namespace

std::vector<Case> attention_cases() {
  return {attention_case("attn-full", Pattern::kFull),
          attention_case("attn-causal", Pattern::kCausal),
          attention_case("attn-window", Pattern::kWindow),
          attention_case("attn-document", Pattern::kDocument),
          attention_case("attn-prefix", Pattern::kPrefix),
          attention_case("attn-random", Pattern::kRandom)};
}

}  // namespace sparsetile::cli
