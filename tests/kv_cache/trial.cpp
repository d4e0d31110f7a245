#include "kv_cache/trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "sparsetile/error.h"
#include "support/accuracy.h"
#include "support/stream.h"
#include "support/workspace.h"

namespace sparsetile::test::kv {
namespace {

constexpr std::int64_t kLayers = 2;
constexpr std::int64_t kMostSequences = 5;
constexpr std::int64_t kCallWindow = 23;

/// Both go by true positions, and not only by distances.
template <class T>
auto own_mask(const T& b, const T& q, const T& kv) {
  return (kv + b) % 5 != 0 || q == kv;
}
template <class T>
auto own_bias(const T& h, const T& q, const T& kv) {
  return (q + 2 * kv + h) % 3;
}

Numbers numbers_of(const Array& array, std::int64_t row) {
  const std::vector<float> values = array.row(row);
  return {values.begin(), values.end()};
}

Numbers rounded(DType dtype, Numbers numbers) {
  for (double& number : numbers) number = rounded_to(dtype, static_cast<float>(number));
  return numbers;
}

struct Attended {
  Numbers out;
  double lse;
};

/// Rounds what a plain formula would to `dtype`.
Attended attend_naively(const Numbers& q, const std::vector<Numbers>& keys,
                        const std::vector<const Numbers*>& values, const Numbers& biases,
                        std::optional<DType> dtype) {
  const auto narrow = [&](const Numbers& numbers) {
    return dtype ? rounded(*dtype, numbers) : numbers;
  };
  const Numbers query = narrow(q);
  Numbers weights;
  for (std::size_t j = 0; j < keys.size(); ++j) {
    const double dot = std::inner_product(query.begin(), query.end(), narrow(keys[j]).begin(), 0.0);
    weights.push_back(std::exp(dot / std::sqrt(static_cast<double>(q.size())) + biases[j]));
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= sum;
  weights = narrow(weights);
  Numbers out(values[0]->size());
  for (std::size_t j = 0; j < keys.size(); ++j) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] += weights[j] * (*values[j])[i];
  }
  return {narrow(out), std::log(sum)};
}

}  // namespace

Trial::Trial(const Setting& setting, Device device, std::uint64_t seed)
    : setting_(setting), device_(device), random_(seed) {
  config_ = {
      .layers = kLayers,
      .kv_heads = random_.between(1, 2),
      .head_dim = setting.head_dim,
      .value_dim = setting.value_dim,
      .dtype = setting.dtype,
      .page_size = setting.odd_pages ? random_.pick({1, 3, 16, 64}) : random_.pick({8, 16, 16, 64}),
      .inline_rope = setting.inline_rope};
  config_.limits = {ceil_div(4 * setting.longest_step, config_.page_size) + 4, kMostSequences + 2,
                    kMostSequences * setting.longest_step + 3};
  heads_ = config_.kv_heads * random_.between(1, 2);
  // A key that is rotated first could round to another e4m3 number than the naive one.
  if (setting.inline_rope || (!setting.e4m3 && !random_.one_in(4))) {
    rope_ = NaiveRope::random(setting.head_dim, random_);
    config_.rope = rope_->rope(setting.head_dim);
  }
  if (setting.e4m3) {
    config_.fp8_scales = {{0.125F, 0.25F, 0.0625F, 0.5F}, {0x1p-8F}};  // The second saturates.
    config_.fp8_scales->k.resize(random_.pick({1L, config_.kv_heads, kLayers * config_.kv_heads}));
  }
  if (random_.one_in(2)) common_options_.window = random_.between(1, 30);
  if (setting.functions) {
    using In = const Expression&;
    options_.mask = MaskFunction([](In b, In, In q, In kv) { return own_mask(b, q, kv); });
    options_.score =
        ScoreFunction([](In x, In, In h, In q, In kv) { return x + own_bias(h, q, kv); });
    if (random_.one_in(2)) options_.window = kCallWindow;
  }
  runner_ = [this](const Step& step, auto& arrays) { attend_directly(step, arrays); };
  cache_ = std::make_unique<KVCache>(config_, allocate(config_), Context{thread_stream});
}

Tensor Trial::allocate(const KVCacheConfig& config) {
  memories_.emplace_back(DType::kUInt8, Dims{KVCache::memory_bytes(config)}, Layout::kContiguous);
  memories_.back().poison();
  return memories_.back().on(device_);
}

void Trial::use_runner(std::int64_t rows, Runner runner) {
  fixed_rows_ = rows;
  runner_ = std::move(runner);
}

std::vector<LayerArrays> Trial::make_arrays(std::int64_t rows) {
  const auto input = [&](std::int64_t heads, std::int64_t width, bool any_layout) {
    const Layout layout = any_layout ? result_layout(random_) : Layout::kContiguous;
    Array array(config_.dtype, {rows, heads, width},
                fixed_rows_ > 0 ? Layout::kContiguous : layout);
    array.fill_normal(random_);
    return array;
  };
  std::vector<LayerArrays> arrays;
  for (std::int64_t layer = 0; layer < kLayers; ++layer) {
    const bool odd = random_.one_in(3);
    arrays.push_back({input(heads_, setting_.head_dim, odd && rope_),
                      input(config_.kv_heads, setting_.head_dim, odd),
                      input(config_.kv_heads, setting_.value_dim, odd),
                      Array(config_.dtype, {rows, heads_, setting_.value_dim}, Layout::kContiguous),
                      Array(DType::kFloat32, {rows, heads_}, Layout::kContiguous)});
  }
  return arrays;
}

void Trial::attend_directly(const Step& step, std::vector<LayerArrays>& arrays) {
  for (std::int64_t layer = 0; layer < kLayers; ++layer) {
    LayerArrays& one = arrays[layer];
    const Tensor q = one.q.on(device_);
    const Tensor k = one.k.on(device_);
    const Tensor v = one.v.on(device_);
    const AttentionResult result{one.out.on(device_), one.lse.on(device_)};
    const GuardedWorkspace workspace(
        step.attend_workspace_bytes(layer, q, k, v, result, options_, nullptr));
    step.attend(layer, q, k, v, result, options_, workspace.context());
    one.out.fetch();
    one.lse.fetch();
    EXPECT_TRUE(workspace.is_intact());
  }
}

Numbers Trial::stored(Numbers head, const std::vector<float>& scales, std::int64_t at) const {
  const float scale = scales[at % scales.size()];
  for (double& number : head) {
    number = e4m3_to_float(float_to_e4m3(static_cast<float>(number) / scale)) * scale;
  }
  return head;
}

Numbers Trial::at_place(const Numbers& head, const NaiveSequence& sequence, std::int64_t past,
                        std::int64_t position) const {
  if (!rope_) return head;
  const SequenceOptions& options = sequence.options;
  std::int64_t gone = 0;
  if (config_.inline_rope && options.window) {
    gone = std::max<std::int64_t>(past + 1 - *options.window - options.sinks, 0);
  }
  const auto last = std::ranges::max_element(sequence.tokens, {}, &NaiveToken::position);
  return rope_->rotated(head, position < options.sinks ? position : position - gone,
                        last->position + 1 - gone);
}

void Trial::store(NaiveSequence& sequence, std::int64_t past, std::int64_t first_row,
                  const std::vector<LayerArrays>& arrays) const {
  for (std::int64_t index = past; index < sequence.length(); ++index) {
    NaiveToken& token = sequence.tokens[index];
    for (std::int64_t at = 0; at < kLayers * config_.kv_heads; ++at) {
      const LayerArrays& layer = arrays[at / config_.kv_heads];
      const std::int64_t row =
          (first_row + index - past) * config_.kv_heads + at % config_.kv_heads;
      Numbers k = numbers_of(layer.k, row);
      Numbers v = numbers_of(layer.v, row);
      if (!config_.inline_rope) k = at_place(k, sequence, past, token.position);
      token.k.push_back(config_.fp8_scales ? stored(k, config_.fp8_scales->k, at) : k);
      token.v.push_back(config_.fp8_scales ? stored(v, config_.fp8_scales->v, at) : v);
    }
  }
}

void Trial::check_attention(const std::vector<std::int64_t>& seqs,
                            const std::vector<std::int64_t>& pasts, std::int64_t layer,
                            const LayerArrays& arrays) const {
  Accuracy accuracy(config_.dtype);
  std::int64_t row = 0;  // of a token and a head
  for (std::int64_t b = 0; b < std::ssize(seqs); ++b) {
    const NaiveSequence& sequence = naive_.at(seqs[b]);
    const std::int64_t count = (sequence.length() - pasts[b]) * heads_;
    for (std::int64_t i = 0; i < count; ++i, ++row) {
      // Long steps are sampled, since the reference is slow.
      if (count > 32 && (row * 7 + layer) % 11 != 0) continue;
      const std::int64_t index = pasts[b] + i / heads_;
      const std::int64_t h = i % heads_;
      const std::int64_t q = sequence.tokens[index].position;
      const std::int64_t at = (layer * heads_ + h) / (heads_ / config_.kv_heads);
      std::vector<Numbers> keys;
      std::vector<const Numbers*> values;
      Numbers biases;
      for (const std::int64_t seen : sequence.seen_by(index)) {
        const NaiveToken& token = sequence.tokens[seen];
        const std::int64_t kv = token.position;
        if (setting_.functions && !own_mask(b, q, kv)) continue;
        if (options_.window && q - kv >= *options_.window) continue;
        keys.push_back(config_.inline_rope ? at_place(token.k[at], sequence, pasts[b], kv)
                                           : token.k[at]);
        values.push_back(&token.v[at]);
        biases.push_back(setting_.functions ? static_cast<double>(own_bias(h, q, kv)) : 0);
      }
      const Numbers query = at_place(numbers_of(arrays.q, row), sequence, pasts[b], q);
      const Attended exact = attend_naively(query, keys, values, biases, std::nullopt);
      const Attended plain = attend_naively(query, keys, values, biases, config_.dtype);
      for (std::int64_t column = 0; column < setting_.value_dim; ++column) {
        const std::int64_t element = row * setting_.value_dim + column;
        accuracy.add(element, arrays.out.get(element), static_cast<float>(plain.out[column]),
                     exact.out[column]);
      }
      // Rotated queries and keys are rounded before their products, as in the plain formula. One
      // that lies at a tie may round the other way.
      ASSERT_TRUE(is_close_logarithm(arrays.lse.get(row), plain.lse) ||
                  (rope_ && std::abs(arrays.lse.get(row) - exact.lse) <= ulp(config_.dtype, 2)))
          << "row " << row << ": " << arrays.lse.get(row) << ", expected " << plain.lse;
    }
  }
  EXPECT_TRUE(accuracy.holds()) << "layer " << layer;
  for (; row < arrays.out.rows(); ++row) {
    ASSERT_EQ(arrays.lse.get(row), -kInfinity) << "padding row " << row;
    ASSERT_EQ(arrays.out.row(row), std::vector<float>(setting_.value_dim)) << "padding row " << row;
  }
}

void Trial::add(std::int64_t seq, const SequenceOptions& options) {
  cache_->add(seq, options);
  naive_[seq] = {options};
}

void Trial::fork(std::int64_t parent, std::int64_t child, std::int64_t position) {
  const std::int64_t free_pages = cache_->free_pages();
  cache_->fork(parent, child, position);
  EXPECT_EQ(cache_->free_pages(), free_pages);
  NaiveSequence& copy = naive_[child] = naive_.at(parent);
  copy.truncate(position);
  copy.tree = 0;
}

void Trial::step(const std::vector<std::int64_t>& seqs, const std::vector<std::int64_t>& lengths,
                 const std::vector<std::vector<std::int64_t>>& parents) {
  const Step begun = cache_->begin(seqs, lengths, parents, {thread_stream});
  const std::int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  std::vector<LayerArrays> arrays =
      make_arrays(fixed_rows_ > 0 ? fixed_rows_ : tokens + random_.pick({0, 0, 3}));
  runner_(begun, arrays);
  std::vector<std::int64_t> pasts;
  for (std::int64_t b = 0, row = 0; b < std::ssize(seqs); row += lengths[b++]) {
    NaiveSequence& sequence = naive_.at(seqs[b]);
    pasts.push_back(sequence.length());
    sequence.append(lengths[b], parents.empty() ? std::vector<std::int64_t>() : parents[b]);
    store(sequence, pasts.back(), row, arrays);
  }
  for (std::int64_t layer = 0; layer < kLayers; ++layer) {
    check_attention(seqs, pasts, layer, arrays[layer]);
  }
}

void Trial::random_step() {
  std::vector<std::int64_t> seqs;
  for (const auto& [seq, sequence] : naive_) {
    if (sequence.tree == 0 && !random_.one_in(4)) seqs.push_back(seq);
  }
  if (random_.one_in(3)) random_.shuffle(seqs);
  std::vector<std::int64_t> lengths;
  std::vector<std::vector<std::int64_t>> parents(seqs.size());
  std::int64_t room = fixed_rows_ > 0 ? fixed_rows_ : config_.limits.max_step_tokens;
  std::int64_t most_pages = 0;
  for (std::vector<std::int64_t>& tree : parents) {
    const std::int64_t wanted = random_.between(0, random_.pick({2L, 12L, setting_.longest_step}));
    lengths.push_back(std::min(wanted, room));
    room -= lengths.back();
    most_pages += ceil_div(lengths.back(), config_.page_size) + 1;
    if (!setting_.masks || !random_.one_in(4)) continue;
    for (std::int64_t i = 0; i < lengths.back(); ++i) {
      tree.push_back(random_.between(std::max(i - random_.pick({2L, 200L}), -1L), i - 1));
    }
  }
  try {
    step(seqs, lengths, parents);
  } catch (const CacheFull&) {
    EXPECT_GT(most_pages, cache_->free_pages());
  }
}

/// Pops or forks, and expects a refusal only where history may have been freed.
void Trial::random_cut(std::int64_t seq, bool forks) {
  NaiveSequence& sequence = naive_.at(seq);
  const std::int64_t most = sequence.length() - (forks ? sequence.tree : 0);
  const std::int64_t length =
      random_.between(std::max<std::int64_t>(most - random_.pick({0, 5, 1000}), 0), most);
  try {
    if (forks) return fork(seq, next_seq_++, length);
    cache_->pop(seq, sequence.length() - length);
    sequence.truncate(length);
  } catch (const InvalidArgument& error) {
    EXPECT_NE(std::string_view(error.what()).find("freed history"), std::string_view::npos);
    EXPECT_GT(length, sequence.options.sinks);
    EXPECT_LT(length - sequence.options.window.value_or(-length), sequence.freed_until);
  }
}

void Trial::move_to_copy() {
  KVCacheLimits& limits = config_.limits;
  const std::int64_t used = limits.num_pages - cache_->free_pages();
  limits.num_pages = std::max(used, limits.num_pages + random_.between(-2, 5));
  ++limits.max_seqs;
  cache_ = std::make_unique<KVCache>(*cache_, limits, allocate(config_), Context{thread_stream});
  EXPECT_EQ(cache_->free_pages(), limits.num_pages - used);
}

void Trial::random_operation() {
  const std::int64_t count = std::ssize(naive_);
  const std::int64_t choice = random_.between(0, 19);
  if (count == 0 || (count < kMostSequences && choice < 3)) {
    SequenceOptions options = setting_.masks ? SequenceOptions{} : common_options_;
    if (setting_.masks && random_.one_in(2)) {
      options = {random_.pick({1, 5, 16, 150}), random_.pick({0, 0, 1, 4, 130})};
    }
    return add(next_seq_++, options);
  }
  auto& [seq, sequence] = *std::next(naive_.begin(), random_.between(0, count - 1));
  if (sequence.tree > 0 && choice < 17) {
    const std::int64_t leaf = random_.between(-1, sequence.tree - 1);
    if (choice < 4) return random_cut(seq, choice < 2 && count < kMostSequences);
    cache_->accept(seq, leaf, {thread_stream});
    sequence.accept(leaf);
  } else if (choice < 8) {
    random_cut(seq, choice < 6 && count < kMostSequences);
  } else if (choice == 8) {
    cache_->remove(seq);
    naive_.erase(std::int64_t{seq});
  } else if (choice == 9 && fixed_rows_ == 0) {
    move_to_copy();
  } else {
    random_step();
  }
}

void Trial::check_state() {
  std::int64_t unshared_pages = 0;
  for (const auto& [seq, sequence] : naive_) {
    ASSERT_EQ(cache_->length(seq), sequence.length());
    unshared_pages += ceil_div(sequence.length(), config_.page_size);
    std::vector<const NaiveToken*> kept;
    for (std::int64_t i = 0; i < sequence.length(); ++i) {
      if (sequence.sees(sequence.length() - 1, i)) kept.push_back(&sequence.tokens[i]);
    }
    ASSERT_EQ(cache_->read_length(seq), std::ssize(kept));
    const std::int64_t layer = random_.between(0, kLayers - 1);
    const auto result = [&](std::int64_t width) {
      return Array(config_.dtype, {std::ssize(kept), config_.kv_heads, width},
                   result_layout(random_), Array::Role::kResult);
    };
    Array k = result(setting_.head_dim);
    Array v = result(setting_.value_dim);
    cache_->read(seq, layer, k.on(device_), v.on(device_), {thread_stream});
    k.fetch();
    v.fetch();
    Accuracy accuracy(config_.dtype);
    for (std::int64_t row = 0; row < k.rows(); ++row) {
      const NaiveToken& token = *kept[row / config_.kv_heads];
      const std::int64_t at = layer * config_.kv_heads + row % config_.kv_heads;
      ASSERT_EQ(numbers_of(v, row), token.v[at]) << "sequence " << seq << ", row " << row;
      const std::vector<float> key = k.row(row);
      for (std::size_t i = 0; i < key.size(); ++i) {
        accuracy.add(row, key[i], static_cast<float>(token.k[at][i]), token.k[at][i]);
      }
    }
    ASSERT_TRUE(accuracy.holds()) << "sequence " << seq;
    ASSERT_TRUE(k.is_poison_outside() && v.is_poison_outside());
  }
  EXPECT_LE(config_.limits.num_pages - cache_->free_pages(), unshared_pages);
}

void Trial::finish() {
  check_state();
  for (const auto& [seq, sequence] : naive_) cache_->remove(seq);
  naive_.clear();
  EXPECT_EQ(cache_->free_pages(), config_.limits.num_pages);
}

}  // namespace sparsetile::test::kv
