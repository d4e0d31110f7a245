#include "kv_cache/naive.h"

#include <algorithm>
#include <cmath>

namespace sparsetile::test::kv {
namespace {

constexpr std::int64_t kTrainedLength = 40;

}  // namespace

NaiveRope NaiveRope::random(std::int64_t head_dim, Random& random) {
  NaiveRope naive{{}, {kTrainedLength, random.one_in(2)}, head_dim / 2};
  RopeParameters& parameters = naive.parameters;
  parameters.rope_type = random.pick({"default", "dynamic", "longrope"});
  if (random.one_in(2)) naive.pairs = random.pick({1L, std::max(head_dim / 4, 1L), naive.pairs});
  if (parameters.rope_type == "longrope") naive.pairs = std::min<std::int64_t>(naive.pairs, 144);
  parameters.partial_rotary_factor =
      std::min((2 * static_cast<double>(naive.pairs) + 0.5) / static_cast<double>(head_dim), 1.0);
  parameters.rope_theta = random.pick({1e4, 5e5});
  parameters.factor = 4;
  parameters.attention_factor = 1.25;
  for (std::int64_t i = 0; i < naive.pairs; ++i) {
    parameters.short_factor.push_back(static_cast<double>(random.between(10, 20)) / 10);
    parameters.long_factor.push_back(static_cast<double>(random.between(10, 90)) / 10);
  }
  return naive;
}

Numbers NaiveRope::rotated(Numbers head, std::int64_t position, std::int64_t length) const {
  const auto width = static_cast<double>(2 * pairs);
  const bool longrope = parameters.rope_type == "longrope";
  double base = parameters.rope_theta;
  if (parameters.rope_type == "dynamic" && length > kTrainedLength && pairs > 1) {
    base *= std::pow(4.0 * static_cast<double>(length) / kTrainedLength - 3, width / (width - 2));
  }
  const Numbers& factors =
      length > kTrainedLength ? parameters.long_factor : parameters.short_factor;
  const double magnitude = longrope ? 1.25 : 1;
  for (std::int64_t i = 0; i < pairs; ++i) {
    const double frequency =
        std::pow(base, static_cast<double>(-2 * i) / width) / (longrope ? factors[i] : 1);
    const double angle = static_cast<double>(position) * frequency;
    double& x = head[options.interleaved ? 2 * i : i];
    double& y = head[options.interleaved ? 2 * i + 1 : i + pairs];
    const double turned = x * std::cos(angle) - y * std::sin(angle);
    y = magnitude * (x * std::sin(angle) + y * std::cos(angle));
    x = magnitude * turned;
  }
  return head;
}

bool NaiveSequence::sees(std::int64_t query_position, std::int64_t key_position) const {
  return !options.window || key_position < options.sinks ||
         query_position - key_position < *options.window;
}

std::vector<std::int64_t> NaiveSequence::seen_by(std::int64_t index) const {
  std::vector<std::int64_t> seen;
  for (std::int64_t i = index; i >= 0; i = tokens[i].parent) {
    if (sees(tokens[index].position, tokens[i].position)) seen.push_back(i);
  }
  return seen;
}

void NaiveSequence::append(std::int64_t count, const std::vector<std::int64_t>& parents) {
  const std::int64_t past = length();
  if (options.window) freed_until = std::max(freed_until, past - *options.window);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t parent = past + (parents.empty() ? i - 1 : parents[i]);
    tokens.push_back({parent < 0 ? 0 : tokens[parent].position + 1, parent});
  }
  tree = std::ssize(parents);
}

void NaiveSequence::truncate(std::int64_t count) {
  tree = std::max<std::int64_t>(tree - (length() - count), 0);
  tokens.resize(count);
}

void NaiveSequence::accept(std::int64_t leaf) {
  const std::int64_t past = length() - tree;
  std::vector<NaiveToken> path;
  for (std::int64_t i = past + leaf; i >= past; i = tokens[i].parent) path.push_back(tokens[i]);
  truncate(past);
  for (; !path.empty(); path.pop_back()) {
    path.back().parent = length() - 1;
    tokens.push_back(path.back());
  }
}

}  // namespace sparsetile::test::kv
