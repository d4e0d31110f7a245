#include "moe/layer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>
#include <thread>

#include "core/arithmetic.h"
#include "core/fp8.h"
#include "core/tensor.h"
#include "support/accuracy.h"

namespace sparsetile::test {
namespace {

constexpr std::int64_t kScaleWidth = 128;

bool have_same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  const auto bits = [](float value) { return std::bit_cast<std::uint32_t>(value); };
  return std::ranges::equal(a, b, {}, bits, bits);
}

void accumulate(std::vector<float>& sum, float weight, const std::vector<float>& row, DType dtype) {
  sum.resize(row.size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    sum[i] = std::fma(weight, rounded_to(dtype, row[i]), sum[i]);
  }
}

}  // namespace

LayerPass::LayerPass(moe::Rank& rank, Layer layer, void* stream)
    : rank_(rank), options_(rank.options()), layer_(std::move(layer)), context_{stream} {
  Random random = random_for(rank.index(), 0, 0);
  const bool odd = layer_.odd_arrays;
  const auto any_layout = [&] {
    const Layout layout = result_layout(random);
    return odd ? layout : Layout::kContiguous;
  };
  const auto result = [](DType dtype, const Dims& shape, Layout layout) {
    return Array(dtype, shape, layout, Array::Role::kResult);
  };
  const std::int64_t count = layer_.tokens[rank.index()];
  const std::int64_t hidden = options_.hidden;
  const std::int64_t scales = ceil_div(hidden, kScaleWidth);
  const std::int64_t capacity = rank.capacity();
  const std::int64_t experts = std::ssize(rank.local_experts());
  const DType dtype = options_.dtype;
  x_ = {layer_.form == TokenForm::kQuantised ? DType::kFloat8E4M3 : dtype,
        {count, hidden},
        any_layout()};
  x_scales_ = {DType::kFloat32, {count, scales}, any_layout()};
  x_tags_ = {DType::kInt32, {count, options_.tag_words}, any_layout()};
  ids_ = {odd ? DType::kInt32 : DType::kInt64, {count, options_.top_k}, any_layout()};
  weights_ = {odd ? dtype : DType::kFloat32, {count, options_.top_k}, any_layout()};
  rows_ = result(layer_.form == TokenForm::kPlain ? dtype : DType::kFloat8E4M3, {capacity, hidden},
                 odd ? random.pick({Layout::kPadded, Layout::kReversed, Layout::kMisaligned})
                     : Layout::kContiguous);
  scales_ = result(DType::kFloat32,
                   options_.rows_per_expert ? Dims{experts, *options_.rows_per_expert, scales}
                                            : Dims{capacity, scales},
                   Layout::kColumnMajor);
  tags_ = result(DType::kInt32, {capacity, options_.tag_words}, any_layout());
  starts_ = result(DType::kInt32, {experts}, any_layout());
  ends_ = result(DType::kInt32, {experts}, any_layout());
  routes_ = result(DType::kInt32, {rank.route_words()}, Layout::kContiguous);
  expert_rows_ = {dtype, {layer_.identity ? 0 : capacity, hidden}, any_layout()};
  out_ = result(dtype, {count, hidden}, any_layout());
  reseed(layer_.seed);
}

void LayerPass::reseed(std::uint64_t seed) {
  layer_.seed = seed;
  const int me = rank_.index();
  const bool quantised = layer_.form == TokenForm::kQuantised;
  for (std::int64_t token = 0; token < layer_.tokens[me]; ++token) {
    x_.set_row(token, quantised ? arrival(me, token).numbers : input(me, token));
    if (quantised) x_scales_.set_row(token, arrival(me, token).scales);
    for (std::int64_t word = 0; word < options_.tag_words; ++word) {
      x_tags_.set_integer(token * options_.tag_words + word, tag(me, token, word));
    }
    std::int64_t entry = token * options_.top_k;
    for (const Choice& choice : choices(me, token)) {
      ids_.set_integer(entry, choice.expert);
      weights_.set(entry++, choice.expert < 0 ? kNaN : choice.weight);
    }
  }
  for (Array* array : {&rows_, &scales_, &tags_, &starts_, &ends_, &routes_, &out_})
    array->poison();
  const Device device = options_.device;
  const auto on_if = [&](bool wanted, Array& array) {
    return wanted ? std::optional(array.on(device)) : std::nullopt;
  };
  const bool tagged = options_.tag_words > 0;
  tokens = {x_.on(device), ids_.on(device), weights_.on(device), on_if(quantised, x_scales_),
            on_if(tagged, x_tags_)};
  got = {rows_.on(device),
         starts_.on(device),
         ends_.on(device),
         routes_.on(device),
         on_if(layer_.form != TokenForm::kPlain, scales_),
         on_if(tagged, tags_)};
  expert_rows = layer_.identity ? got.rows : expert_rows_.on(device);
  out = out_.on(device);
}

Random LayerPass::random_for(int source, std::int64_t token, int purpose) const {
  return Random(((layer_.seed * 1024 + source) * 4 + purpose) << 24 | token);
}

std::vector<LayerPass::Choice> LayerPass::choices(int source, std::int64_t token) const {
  Random random = random_for(source, token, 1);
  const bool is_idle = random.one_in(12);
  std::vector<Choice> list(options_.top_k);
  for (Choice& choice : list) {
    choice = {random.between(0, options_.experts - 1),
              rounded_to(layer_.odd_arrays ? options_.dtype : DType::kFloat32, random.normal())};
    if (layer_.choose) {
      choice.expert = layer_.choose(choice.expert);
    } else if (is_idle || random.one_in(6)) {
      choice.expert = random.pick<std::int64_t>({-1, -1, -7, options_.experts, INT64_C(1) << 32});
    }
  }
  return list;
}

std::vector<float> LayerPass::input(int source, std::int64_t token) const {
  Random random = random_for(source, token, 2);
  std::vector<float> numbers(options_.hidden);
  float size = 0;
  for (std::int64_t i = 0; i < options_.hidden; ++i) {
    if (i % kScaleWidth == 0) size = random.pick({0.0F, 0.01F, 1.0F, 1.0F, 1.0F, 37.0F});
    numbers[i] = rounded_to(options_.dtype, size * random.normal());
  }
  return numbers;
}

LayerPass::Arrival LayerPass::arrival(int source, std::int64_t token) const {
  Arrival result{input(source, token), {}};
  if (layer_.form == TokenForm::kPlain) return result;
  for (std::int64_t first = 0; first < options_.hidden; first += kScaleWidth) {
    const auto group =
        std::span(result.numbers).subspan(first, std::min(kScaleWidth, options_.hidden - first));
    double largest = 0;
    for (const float number : group) largest = std::max<double>(largest, std::abs(number));
    double scale = std::exp2(std::ceil(std::log2(std::max(largest / kE4m3Max, 1e-4))));
    if (layer_.form == TokenForm::kQuantised)
      scale *= 1.25;  // A caller's need not be a power of 2.
    for (float& number : group)
      number = e4m3_to_float(float_to_e4m3(static_cast<float>(number / scale)));
    result.scales.push_back(static_cast<float>(scale));
  }
  return result;
}

std::int64_t LayerPass::tag(int source, std::int64_t token, std::int64_t word) const {
  return (token * 1024 + word) * rank_.ranks() + source + 1;
}

int LayerPass::rank_of(std::int64_t expert) const {
  return expert < 0 || expert >= options_.experts ? -1 : options_.placement[expert];
}

std::vector<double> LayerPass::expert_output(std::int64_t expert, const Arrival& token) const {
  const auto value = [&](std::int64_t i) {
    return double{token.numbers[i]} * (token.scales.empty() ? 1 : token.scales[i / kScaleWidth]);
  };
  std::vector<double> output(options_.hidden);
  for (std::int64_t i = 0; i < options_.hidden; ++i) {
    const double gate = value((i + expert + 1) % options_.hidden);
    output[i] = layer_.identity ? value(i)
                                : value(i) * gate / (1 + std::abs(gate)) +
                                      0.125 * static_cast<double>((expert + i) % 7 - 3);
  }
  return output;
}

LayerPass::Arrival LayerPass::arrived(std::int64_t row) const {
  return {rows_.row(row),
          layer_.form == TokenForm::kPlain ? std::vector<float>{} : scales_.row(row)};
}

testing::AssertionResult LayerPass::got_its_rows() {
  for (Array* array : {&rows_, &scales_, &tags_, &starts_, &ends_, &routes_}) {
    array->fetch();
    if (!array->is_poison_outside()) return testing::AssertionFailure() << "a guard was written";
  }
  std::map<std::int64_t, std::vector<std::pair<int, std::int64_t>>> senders;
  for (int source = 0; source < rank_.ranks(); ++source) {
    for (std::int64_t token = 0; token < layer_.tokens[source]; ++token) {
      for (const Choice& choice : choices(source, token))
        senders[choice.expert].emplace_back(source, token);
    }
  }
  std::vector<bool> used(rank_.capacity());
  std::int64_t row = 0;
  for (std::int64_t local = 0; local < std::ssize(rank_.local_experts()); ++local) {
    const auto& list = senders[rank_.local_experts()[local]];
    row = options_.rows_per_expert ? local * *options_.rows_per_expert
                                   : round_up(row, options_.align);
    if (starts_.get_integer(local) != row || ends_.get_integer(local) != row + std::ssize(list)) {
      return testing::AssertionFailure()
             << "local expert " << local << " has rows " << starts_.get_integer(local) << " to "
             << ends_.get_integer(local) << ", expected " << list.size() << " from " << row;
    }
    for (const auto& [source, token] : list) {
      const Arrival expected = arrival(source, token);
      const Arrival actual = arrived(row);
      bool same = have_same_bits(actual.numbers, expected.numbers) &&
                  have_same_bits(actual.scales, expected.scales);
      for (std::int64_t word = 0; word < options_.tag_words; ++word) {
        same &= tags_.get_integer(row * options_.tag_words + word) == tag(source, token, word);
      }
      if (!same) {
        return testing::AssertionFailure()
               << "row " << row << " is not token " << token << " of rank " << source;
      }
      used[row++] = true;
    }
  }
  for (row = 0; row < rank_.capacity(); ++row) {
    if (!used[row] && !std::isnan(rows_.get(row * options_.hidden))) {
      return testing::AssertionFailure() << "unused row " << row << " was written";
    }
  }
  return testing::AssertionSuccess();
}

void LayerPass::run_experts() {
  if (layer_.identity) return;
  expert_rows_.poison();
  for (std::int64_t local = 0; local < std::ssize(rank_.local_experts()); ++local) {
    for (std::int64_t row = starts_.get_integer(local); row < ends_.get_integer(local); ++row) {
      const std::vector<double> output = expert_output(rank_.local_experts()[local], arrived(row));
      expert_rows_.set_row(row, std::vector<float>(output.begin(), output.end()));
    }
  }
  expert_rows = expert_rows_.on(options_.device);
}

std::vector<float> LayerPass::rounded_sums(std::int64_t token) const {
  const Arrival mine = arrival(rank_.index(), token);
  std::map<int, std::vector<float>> by_rank;
  for (const Choice& choice : choices(rank_.index(), token)) {
    if (rank_of(choice.expert) < 0) continue;
    const std::vector<double> output = expert_output(choice.expert, mine);
    accumulate(by_rank[rank_of(choice.expert)], choice.weight, {output.begin(), output.end()},
               options_.dtype);
  }
  std::map<int, std::vector<float>> by_node;
  for (const auto& [rank, sum] : by_rank)
    accumulate(by_node[options_.nodes[rank]], 1, sum, options_.dtype);
  std::vector<float> total(options_.hidden);
  for (const auto& [node, sum] : by_node) accumulate(total, 1, sum, options_.dtype);
  for (float& number : total) number = rounded_to(options_.dtype, number);
  return total;
}

testing::AssertionResult LayerPass::got_its_sums() {
  out_.fetch();
  if (!out_.is_poison_outside()) return testing::AssertionFailure() << "a guard was written";
  for (std::int64_t token = 0; token < layer_.tokens[rank_.index()]; ++token) {
    const Arrival mine = arrival(rank_.index(), token);
    std::vector<double> exact(options_.hidden);
    std::vector<double> magnitude(options_.hidden, 1e-3);
    for (const Choice& choice : choices(rank_.index(), token)) {
      if (rank_of(choice.expert) < 0) continue;
      const std::vector<double> output = expert_output(choice.expert, mine);
      for (std::int64_t i = 0; i < options_.hidden; ++i) {
        exact[i] += choice.weight * output[i];
        magnitude[i] += std::abs(choice.weight * output[i]);
      }
    }
    // The experts' outputs and the three sums are each rounded by half a unit.
    const double bound = 2 * ulp(options_.dtype, 1);
    const std::vector<float> actual = out_.row(token);
    for (std::int64_t i = 0; i < options_.hidden; ++i) {
      if (std::abs(actual[i] - exact[i]) <= bound * magnitude[i]) continue;
      return testing::AssertionFailure()
             << "rank " << rank_.index() << " has " << actual[i] << " at " << token << ", " << i
             << ", expected " << exact[i];
    }
    if (!have_same_bits(actual, rounded_sums(token))) {
      return testing::AssertionFailure() << "token " << token << " is rounded in another way";
    }
  }
  return testing::AssertionSuccess();
}

bool LayerPass::sums_are_nan() {
  out_.fetch();
  for (std::int64_t i = 0; i < out_.size(); ++i) {
    if (!std::isnan(out_.get(i))) return false;
  }
  return !out_.is_all_poison();
}

testing::AssertionResult LayerPass::run() {
  dispatch();
  rank_.check(context_);
  // Goes on after wrong rows, since the other ranks do.
  const testing::AssertionResult rows = got_its_rows();
  if (rows) run_experts();
  combine();
  rank_.check(context_);
  return rows ? got_its_sums() : rows;
}

moe::Traffic LayerPass::expected_traffic() const {
  const int me = rank_.index();
  const std::vector<int>& nodes = options_.nodes;
  const auto place_in_node = [&](int rank) {
    return std::count(nodes.begin(), nodes.begin() + rank, nodes[rank]);
  };
  std::int64_t sent = 0;
  std::int64_t returned = 0;
  for (int source = 0; source < rank_.ranks(); ++source) {
    const bool forwards =
        nodes[source] != nodes[me] &&
        place_in_node(source) % std::ranges::count(nodes, nodes[me]) == place_in_node(me);
    for (std::int64_t token = 0; token < layer_.tokens[source]; ++token) {
      std::set<int> needed;
      for (const Choice& choice : choices(source, token)) {
        if (rank_of(choice.expert) >= 0) needed.insert(nodes[rank_of(choice.expert)]);
      }
      needed.erase(nodes[source]);
      if (source == me) sent += std::ssize(needed);
      if (forwards && needed.contains(nodes[me])) ++returned;
    }
  }
  const std::int64_t plain = options_.hidden * size_of(options_.dtype);
  const std::int64_t fp8 = options_.hidden + 4 * ceil_div(options_.hidden, kScaleWidth);
  return {sent * ((layer_.form == TokenForm::kPlain ? plain : fp8) + 4 * options_.tag_words),
          returned * plain};
}

void on_each_rank(std::vector<moe::Rank>& ranks, const std::function<void(moe::Rank&)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (moe::Rank& rank : ranks) {
    threads.emplace_back([&] {
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << &rank - ranks.data() << " threw: " << error.what();
      }
    });
  }
}

}  // namespace sparsetile::test
