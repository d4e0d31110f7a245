// Sparse MLA by its definition, one head of one query at a time.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "mla/call.h"
#include "support/accuracy.h"

namespace sparsetile::test {
namespace {

/// The multiply-adds that the check of one call may take, unless one head a list takes more.
constexpr std::int64_t kWorkLimit = 100'000'000;

struct Head {
  std::vector<float> query;
  const KeyRows& keys;
  float scale;
  float sink;
  std::int64_t value_dim;
};

template <class Real>
struct Attention {
  std::vector<Real> out;
  Real largest_score = -kInfinity;
  Real keys_lse = -kInfinity;
  Real lse = -kInfinity;
};

template <class Real>
Real log_sum_exp(const std::vector<Real>& logits) {
  const Real largest = logits.empty() ? -kInfinity : *std::ranges::max_element(logits);
  if (std::isinf(largest)) return largest;
  Real total = 0;
  for (const Real logit : logits) total += std::exp(logit - largest);
  return largest + std::log(total);
}

/// `round` is applied to each matrix product's inputs and results.
template <class Real, class Round>
Attention<Real> attend(const Head& head, Round round) {
  Attention<Real> result{std::vector<Real>(head.value_dim)};
  std::vector<Real> logits;
  for (const std::vector<float>& key : head.keys) {
    Real dot = 0;
    for (std::size_t i = 0; i < key.size(); ++i) dot += Real{head.query[i]} * key[i];
    logits.push_back(round(dot) * head.scale);
    result.largest_score = std::max(result.largest_score, logits.back());
  }
  result.keys_lse = log_sum_exp(logits);
  logits.push_back(head.sink);
  result.lse = log_sum_exp(logits);
  if (std::isinf(result.lse)) return result;

  const Real largest = std::max<Real>(result.largest_score, head.sink);
  Real total = 0;
  for (const Real logit : logits) total += std::exp(logit - largest);
  for (std::size_t j = 0; j < head.keys.size(); ++j) {
    const Real weight = round(std::exp(logits[j] - largest) / total);
    for (std::int64_t i = 0; i < head.value_dim; ++i) result.out[i] += weight * head.keys[j][i];
  }
  for (Real& value : result.out) value = round(value);
  return result;
}

KeyRows visible_keys(const Call& call, std::int64_t list) {
  const Case& spec = call.spec;
  const std::int64_t query = list / spec.groups;
  __int128 position = call.q_offset.value_or(spec.keys - spec.queries);
  if (spec.offset == Offset::kTensor || spec.offset == Offset::kExtremeTensor) {
    position = call.q_offsets.get_integer(query / spec.queries);
  }
  position += query % spec.queries;
  KeyRows keys;
  for (const std::int64_t index : call.picked_rows(list)) {
    if (spec.causal && (index + 1) * spec.kv_stride - 1 > position) continue;
    keys.push_back(call.kv.row(call.kv_row(list, index)));
  }
  return keys;
}

class Comparison {
 public:
  explicit Comparison(const Call& call) : call_(call), spec_(call.spec), accuracy_(spec_.dtype) {}

  /// Compares every `step`th head of a list, and sees that the rest were written.
  void add_list(std::int64_t list, const KeyRows& keys, std::int64_t step) {
    const std::int64_t first = Random(list).between(0, step - 1);
    for (std::int64_t head = 0; head < spec_.group_heads; ++head) {
      const std::int64_t row = list * spec_.group_heads + head;
      if (head % step == first || keys.empty()) {
        compare(row, keys);
      } else if (std::isnan(call_.lse.get(row)) ||
                 !std::ranges::all_of(call_.out.row(row),
                                      [](float x) { return std::isfinite(x); })) {
        complain(row, "is not finite");
      }
    }
  }

  testing::AssertionResult result() const {
    return complaint_.empty() ? accuracy_.holds() : testing::AssertionFailure() << complaint_;
  }

 private:
  void compare(std::int64_t row, const KeyRows& keys) {
    const Head head{call_.q.row(row), keys,
                    spec_.scale.value_or(std::pow(static_cast<double>(spec_.head_dim), -0.5)),
                    spec_.sink_dtype ? call_.sink.get(row % spec_.heads()) : -kInfinity,
                    spec_.value_dim};
    const auto exact = attend<double>(head, [](double x) { return x; });
    const auto plain = attend<float>(head, [&](float x) { return rounded_to(spec_.dtype, x); });

    double lse = exact.lse;
    if (spec_.lse_convention == LseConvention::kFlashMla) {
      lse = keys.empty() ? kInfinity : exact.keys_lse;
    }
    compare_logarithm("lse", call_.lse, row, lse);
    if (spec_.max_logits)
      compare_logarithm("max_logits", call_.max_logits, row, exact.largest_score);

    const std::vector<float> out = call_.out.row(row);
    if ((keys.empty() || head.sink == kInfinity) && out != std::vector<float>(out.size())) {
      complain(row, "is not zero");
    }
#pragma omp critical
    for (std::int64_t i = 0; i < spec_.value_dim; ++i) {
      accuracy_.add(row * spec_.value_dim + i, out[i], plain.out[i], exact.out[i]);
    }
  }

  void compare_logarithm(const char* name, const Array& array, std::int64_t row, double exact) {
    if (is_close_logarithm(array.get(row), exact)) return;
    complain(row, fmt::format("has {} {}, expected {}", name, array.get(row), exact));
  }

  void complain(std::int64_t row, const std::string& text) {
#pragma omp critical
    if (complaint_.empty() || row < complaint_row_) {
      complaint_row_ = row;
      complaint_ =
          fmt::format("query {}, head {} {}", row / spec_.heads(), row % spec_.heads(), text);
    }
  }

  const Call& call_;
  const Case& spec_;
  Accuracy accuracy_;
  std::string complaint_;
  std::int64_t complaint_row_ = 0;
};

}  // namespace

testing::AssertionResult matches_reference(const Call& call) {
  return matches_reference(call, call.spec.picks,
                           [&](std::int64_t list) { return visible_keys(call, list); });
}

testing::AssertionResult matches_reference(
    const Call& call, std::int64_t most_keys,
    const std::function<KeyRows(std::int64_t list)>& keys_of) {
  const Case& spec = call.spec;
  for (const Array* result : {&call.out, &call.lse, &call.max_logits}) {
    if (!result->is_poison_outside()) {
      return testing::AssertionFailure() << "wrote outside a result\n" << to_string(spec);
    }
  }
  const std::int64_t work = call.lse.size() * most_keys * (spec.head_dim + spec.value_dim);
  const std::int64_t step =
      call.check_every_row
          ? 1
          : std::max<std::int64_t>(1, std::min(ceil_div(work, kWorkLimit), spec.group_heads));
  const std::int64_t lists = call.indices.rows();
  Comparison comparison(call);
#pragma omp parallel for schedule(dynamic) if (work > kWorkLimit / 20)
  for (std::int64_t list = 0; list < lists; ++list) comparison.add_list(list, keys_of(list), step);
  return comparison.result() << "\n" << to_string(spec);
}

}  // namespace sparsetile::test
