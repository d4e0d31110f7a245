#include "bench/picks.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "bench/random.h"
#include "cpu/threads.h"

namespace sparsetile::cli {
namespace {

/// Calls `choose(query, worker, list)` with the part of each query's list that has keys to hold.
template <class Choose>
std::vector<std::int32_t> fill_lists(const PickShape& shape, const Choose& choose) {
  std::vector<std::int32_t> lists(shape.queries * shape.picks, -1);
  cpu::parallel_for(shape.queries, cpu::thread_count(), [&](std::int64_t query, int worker) {
    const std::int64_t count = std::min(shape.picks, shape.visible_keys(query));
    choose(query, worker, std::span(lists).subspan(query * shape.picks, count));
  });
  return lists;
}

/// The top keys by independent scores are a uniformly random ordered subset: a partial shuffle.
std::vector<std::int32_t> independent_picks(const PickShape& shape, std::uint64_t seed) {
  const RandomStream random(seed);
  std::vector<std::vector<std::int32_t>> pools(cpu::thread_count());
  return fill_lists(shape, [&](std::int64_t query, int worker, std::span<std::int32_t> list) {
    std::vector<std::int32_t>& pool = pools[worker];
    if (pool.empty()) {
      pool.resize(shape.keys);
      std::iota(pool.begin(), pool.end(), 0);
    }
    for (std::size_t i = 0; i < list.size(); ++i) {
      const std::size_t other =
          i + random.below(shape.visible_keys(query) - i, query * shape.picks + i);
      list[i] = pool[other];
      pool[other] = pool[i];
    }
    // Only the places of picked keys have changed.
    for (const std::int32_t key : list) pool[key] = key;
    std::iota(pool.begin(), pool.begin() + std::ssize(list), 0);
  });
}

std::vector<std::int32_t> correlated_picks(const PickShape& shape, double common_variance,
                                           std::uint64_t seed) {
  struct Candidate {
    float score;
    std::int32_t key;
  };
  struct Scratch {
    std::vector<float> own;
    std::vector<Candidate> candidates;
  };
  const auto better = [](const Candidate& a, const Candidate& b) { return a.score > b.score; };
  const auto common_weight = static_cast<float>(std::sqrt(common_variance));
  const auto own_weight = static_cast<float>(std::sqrt(1 - common_variance));
  const RandomStream random(seed);
  std::vector<float> common(shape.keys);
  random.normal(DType::kFloat32, 0, shape.keys, common.data());

  std::vector<Scratch> scratch(cpu::thread_count());
  return fill_lists(shape, [&](std::int64_t query, int worker, std::span<std::int32_t> list) {
    auto& [own, candidates] = scratch[worker];
    const std::int64_t visible = shape.visible_keys(query);
    own.resize(visible);
    candidates.resize(visible);
    random.normal(DType::kFloat32, (query + 1) * shape.keys, visible, own.data());
    for (std::int32_t key = 0; key < visible; ++key) {
      candidates[key] = {common_weight * common[key] + own_weight * own[key], key};
    }
    const auto last = candidates.begin() + std::ssize(list);
    std::nth_element(candidates.begin(), last, candidates.end(), better);
    std::sort(candidates.begin(), last, better);
    std::transform(candidates.begin(), last, list.begin(),
                   [](const Candidate& candidate) { return candidate.key; });
  });
}

}  // namespace

std::vector<std::int32_t> make_picks(const PickShape& shape, double common_variance,
                                     std::uint64_t seed) {
  return common_variance == 0 ? independent_picks(shape, seed)
                              : correlated_picks(shape, common_variance, seed);
}

}  // namespace sparsetile::cli
