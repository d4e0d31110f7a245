// reduce-rows and forwarder: the combine forwarder's loop, on the whole card and on 8 SMs.

#include "sparsetile/reduce_rows.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "array.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/tensor.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kHidden = 7168;
constexpr std::int64_t kCheckedTokens = 32;

struct RowsShape {
  std::int64_t tokens;
  std::int64_t rows;
  std::int64_t sources;
  /// The chance of each source but the first.
  std::uint32_t percent_present;
  std::optional<std::int64_t> max_sms;
  DType dtype;
};

/// Scattered, and no row is taken twice while there are enough.
std::vector<std::int32_t> draw_sources(const RowsShape& shape) {
  std::vector<std::int32_t> order(shape.rows);
  std::iota(order.begin(), order.end(), 0);
  const RandomStream places(1);
  for (std::uint32_t i = 1; i < order.size(); ++i)
    std::swap(order[i], order[places.below(i + 1, i)]);
  const RandomStream chances(2);
  std::vector<std::int32_t> sources(shape.tokens * shape.sources);
  for (std::int64_t i = 0; i < std::ssize(sources); ++i) {
    const bool present = i % shape.sources == 0 || chances.below(100, i) < shape.percent_present;
    sources[i] = present ? order[i % shape.rows] : -1;
  }
  return sources;
}

class RowSums : public Workload {
 public:
  RowSums(const RowsShape& shape, Device device)
      : shape_(shape),
        lists_(draw_sources(shape)),
        present_(std::ssize(lists_) - std::ranges::count(lists_, -1)),
        rows_(shape.dtype, {shape.rows, kHidden}, device),
        sources_(DType::kInt32, {shape.tokens, shape.sources}, device),
        out_(shape.dtype, {shape.tokens, kHidden}, device) {
    rows_.fill([&](std::int64_t first, std::int64_t count, void* target) {
      RandomStream(3).normal(shape.dtype, first, count, target);
    });
    sources_.fill([&](std::int64_t first, std::int64_t count, void* target) {
      std::copy_n(&lists_[first], count, static_cast<std::int32_t*>(target));
    });
  }

  std::string shape() const override {
    return fmt::format("{} tokens of {}, {:.1f} of {} rows each, {}{}", shape_.tokens, kHidden,
                       static_cast<double>(present_) / static_cast<double>(shape_.tokens),
                       shape_.rows, to_string(shape_.dtype),
                       shape_.max_sms ? fmt::format(", {} SMs", *shape_.max_sms) : "");
  }

  Work work() const override {
    return {.bytes =
                static_cast<double>((present_ + shape_.tokens) * kHidden * size_of(shape_.dtype))};
  }

  Limit limit(const CardRates& rates) const override {
    const Limit memory{work().bytes / rates.read_bytes, "memory"};
    if (!shape_.max_sms) return memory;
    const double rate = static_cast<double>(*shape_.max_sms) * rates.multiprocessor_bytes;
    return slower(memory, {work().bytes / rate, "SMs' streaming"});
  }

  void run(void* stream) const override {
    moe::reduce_rows(rows_.tensor(), sources_.tensor(), out_.tensor(), {.max_sms = shape_.max_sms},
                     {stream});
  }

  void poison_results() override { out_.poison(); }

  SpotCheck check() const override {
    SpotCheck result{.rows = static_cast<int>(std::min(kCheckedTokens, shape_.tokens)),
                     .failure = {}};
    for (int i = 0; i < result.rows && result.failure.empty(); ++i) {
      const std::int64_t token = (shape_.tokens - 1) * i / std::max(1, result.rows - 1);
      const double share = share_of_allowed_error(token);
      result.worst_share = std::max(result.worst_share, share);
      if (!(share <= 1)) result.failure = fmt::format("token {} differs from float64", token);
    }
    return result;
  }

 private:
  /// One rounding of the sum to its type is allowed, and one to float32 for each term.
  double share_of_allowed_error(std::int64_t token) const {
    std::vector<double> sums(kHidden);
    std::vector<double> allowed(kHidden, 0x1p-25);
    for (std::int64_t i = token * shape_.sources; i < (token + 1) * shape_.sources; ++i) {
      if (lists_[i] < 0) continue;
      const std::vector<float> row = rows_.read_floats(lists_[i] * kHidden, kHidden);
      for (std::int64_t column = 0; column < kHidden; ++column) {
        sums[column] += row[column];
        allowed[column] += 0x1p-23 * std::abs(sums[column]);
      }
    }
    const double rounding = shape_.dtype == DType::kBFloat16  ? 0x1p-8
                            : shape_.dtype == DType::kFloat16 ? 0x1p-11
                                                              : 0;
    const std::vector<float> got = out_.read_floats(token * kHidden, kHidden);
    double worst = 0;
    for (std::int64_t column = 0; column < kHidden; ++column) {
      const double share = std::abs(got[column] - sums[column]) /
                           (allowed[column] + rounding * std::abs(sums[column]));
      if (std::isnan(share)) return share;
      worst = std::max(worst, share);
    }
    return worst;
  }

  RowsShape shape_;
  std::vector<std::int32_t> lists_;
  std::int64_t present_;
  Array rows_;
  Array sources_;
  Array out_;
};

Case rows_case(std::string name, std::uint32_t percent_present, std::optional<std::int64_t> sms) {
  return {std::move(name), [=](Device device, Size size, const Overrides& overrides) {
            const std::int64_t tokens = size == Size::kFull ? 4096 : 512;
            const RowsShape shape{.tokens = overrides.queries.value_or(tokens),
                                  .rows = overrides.keys.value_or(8 * tokens),
                                  .sources = overrides.picks.value_or(8),
                                  .percent_present = percent_present,
                                  .max_sms = device.type == DeviceType::kCuda ? sms : std::nullopt,
                                  .dtype = overrides.dtype.value_or(DType::kBFloat16)};
            return std::make_unique<RowSums>(shape, device);
          }};
}

}  // namespace

std::vector<Case> reduce_rows_cases() {
  return {rows_case("reduce-rows", 100, std::nullopt), rows_case("forwarder", 33, 8)};
}

}  // namespace sparsetile::cli
