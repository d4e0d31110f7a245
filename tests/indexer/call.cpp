#include "indexer/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/fp8.h"
#include "core/tensor.h"
#include "support/accuracy.h"
#include "support/workspace.h"

namespace sparsetile::test {
namespace {

constexpr std::int64_t kFp8TokenBytes = 132;
constexpr std::int64_t kSparePages = 2;
constexpr std::int64_t kHuge = std::int64_t{1} << 40;

bool is_given(const Array& array) { return array.shape().rank() > 0; }

std::optional<Tensor> if_given(Array& array, Device device) {
  return is_given(array) ? std::optional(array.on(device)) : std::nullopt;
}

bool in_window(const Array& starts, const Array& ends, std::int64_t row, std::int64_t column) {
  return (!is_given(starts) || starts.get_integer(row) <= column) &&
         (!is_given(ends) || column < ends.get_integer(row));
}

void fetch_and_check_bounds(Array& result, const GuardedWorkspace& workspace) {
  result.fetch();
  EXPECT_TRUE(result.is_poison_outside());
  EXPECT_TRUE(workspace.is_intact());
}

}  // namespace

std::string to_string(const IndexCase& spec) {
  return fmt::format(
      "seed {}: {}, form {}, {} x {} queries, {} heads of {}, top {} of {}, pages of {}, windows "
      "{}",
      spec.seed, to_string(spec.dtype), static_cast<int>(spec.form), spec.sequences, spec.queries,
      spec.heads, spec.head_dim, spec.top_k, spec.columns, spec.page_size,
      static_cast<int>(spec.windows));
}

IndexCall::IndexCall(const IndexCase& spec) : spec(spec), random_(spec.seed) {
  q = input(spec.dtype, per_query({spec.heads, spec.head_dim}));
  weights = input(any_floating_type(), per_query({spec.heads}));
  q.fill_normal(random_);
  weights.fill_normal(random_);
  make_sequences();
  make_windows();
  keys_.resize(spec.sequences * spec.columns);
  if (spec.form == KeyForm::kFlat) {
    make_flat_keys();
  } else {
    make_pages();
  }
}

Array IndexCall::input(DType dtype, const Dims& shape) {
  return {dtype, shape, spec.any_layout ? result_layout(random_) : Layout::kContiguous};
}

Dims IndexCall::per_query(std::vector<std::int64_t> rest) const {
  rest.insert(rest.begin(), spec.form == KeyForm::kPaged ? spec.queries : spec.rows());
  if (spec.form == KeyForm::kPaged) rest.insert(rest.begin(), spec.sequences);
  return Dims(rest);
}

DType IndexCall::any_floating_type() {
  return spec.any_layout ? random_.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16})
                         : DType::kFloat32;
}

DType IndexCall::any_integer_type() {
  return spec.any_layout && random_.one_in(2) ? DType::kInt64 : DType::kInt32;
}

void IndexCall::make_sequences() {
  for (std::int64_t row = 0; row < spec.rows(); ++row) sequence_of_.push_back(row / spec.queries);
  if (spec.form != KeyForm::kRagged) return;
  std::vector<std::int64_t> entries{0};
  for (std::int64_t i = 0; i < spec.sequences; ++i) {
    entries.push_back(random_.between(0, spec.rows()));
  }
  std::ranges::sort(entries);
  if (!random_.one_in(3)) entries.back() = spec.rows();
  if (spec.windows == WindowKind::kWild) {
    entries[random_.between(0, spec.sequences)] = random_.pick({-kHuge, kHuge, spec.rows() / 2});
  }
  q_starts = input(any_integer_type(), {spec.sequences + 1});
  for (std::int64_t i = 0; i <= spec.sequences; ++i) q_starts.set_integer(i, entries[i]);
  for (std::int64_t row = 0; row < spec.rows(); ++row) {
    const std::int64_t below = std::ranges::count_if(entries, [&](auto at) { return at <= row; });
    sequence_of_[row] = below <= spec.sequences ? below - 1 : -1;
  }
}

void IndexCall::make_windows() {
  if (spec.windows == WindowKind::kNone) return;
  ends = input(any_integer_type(), per_query({}));
  if (spec.windows != WindowKind::kCausal) starts = input(any_integer_type(), per_query({}));
  std::int64_t end = 0;
  for (std::int64_t row = 0; row < spec.rows(); ++row) {
    if (spec.windows == WindowKind::kCausal) {
      const bool first = row == 0 || sequence_of_[row] != sequence_of_[row - 1];
      end = first ? random_.between(spec.columns / 2, spec.columns) : end + 1;
      ends.set_integer(row, std::min(end, spec.columns));
      continue;
    }
    const auto bound = [&](std::int64_t low, std::int64_t high) {
      const bool wild = spec.windows == WindowKind::kWild && random_.one_in(3);
      return wild ? random_.pick<std::int64_t>({-kHuge, -1, spec.columns + 1, kHuge})
                  : random_.between(low, high);
    };
    starts.set_integer(row, bound(0, spec.columns * 2 / 3));
    ends.set_integer(row, bound(spec.columns / 3, spec.columns));
  }
}

bool IndexCall::sees(std::int64_t row, std::int64_t column) const {
  return sequence_of_[row] >= 0 && in_window(starts, ends, row, column);
}

std::vector<bool> IndexCall::seen_keys() const {
  std::vector<bool> seen(keys_.size());
  for (std::int64_t row = 0; row < spec.rows(); ++row) {
    for (std::int64_t column = 0; column < spec.columns; ++column) {
      if (sees(row, column)) seen[sequence_of_[row] * spec.columns + column] = true;
    }
  }
  return seen;
}

IndexCall::Key IndexCall::random_key() {
  Key key;
  for (std::int64_t i = 0; i < spec.head_dim; ++i) {
    const float number = random_.normal();
    key.numbers.push_back(spec.dtype == DType::kFloat8E4M3 ? e4m3_to_float(float_to_e4m3(number))
                                                           : rounded_to(spec.dtype, number));
  }
  return key;
}

void IndexCall::make_flat_keys() {
  k = input(spec.dtype, {spec.columns, spec.head_dim});
  if (!spec.any_layout || !random_.one_in(3)) k_scale = input(any_floating_type(), {spec.columns});
  const std::vector<bool> seen = seen_keys();
  for (std::int64_t column = 0; column < spec.columns; ++column) {
    if (!seen[column]) continue;
    Key& key = keys_[column].emplace(random_key());
    k.set_row(column, key.numbers);
    if (!is_given(k_scale)) continue;
    k_scale.set(column, random_.normal());
    key.scale = k_scale.get(column);
  }
}

void IndexCall::make_pages() {
  const std::int64_t width = spec.columns / spec.page_size;
  const std::int64_t pages = spec.sequences * width + kSparePages;
  if (spec.dtype == DType::kFloat8E4M3) {
    const Layout layout = random_.pick(
        {Layout::kContiguous, Layout::kPadded, Layout::kReversed, Layout::kMisaligned});
    k = Array(spec.dtype, {pages, spec.page_size * kFp8TokenBytes},
              spec.any_layout ? layout : Layout::kContiguous);
  } else {
    k = input(spec.dtype, {pages, spec.page_size, spec.head_dim});
  }
  block_table = input(any_integer_type(), {spec.sequences, width});
  std::vector<std::int64_t> order(pages);
  std::iota(order.begin(), order.end(), 0);
  random_.shuffle(order);
  const std::vector<bool> seen = seen_keys();
  for (std::int64_t entry = 0; entry < spec.sequences * width; ++entry) {
    const auto first = seen.begin() + entry * spec.page_size;
    const bool used = std::find(first, first + spec.page_size, true) != first + spec.page_size;
    if (!used || (spec.windows == WindowKind::kWild && random_.one_in(4))) {
      block_table.set_integer(entry, random_.pick<std::int64_t>({-1, -kHuge, pages, kHuge}));
      continue;
    }
    block_table.set_integer(entry, order[entry]);
    for (std::int64_t token = 0; token < spec.page_size; ++token) {
      if (!first[token]) continue;
      Key& key = keys_[entry * spec.page_size + token].emplace(random_key());
      if (spec.dtype == DType::kFloat8E4M3) key.scale = random_.normal();
      store_in_page(order[entry], token, key);
    }
  }
}

void IndexCall::store_in_page(std::int64_t page, std::int64_t token, const Key& key) {
  if (spec.dtype != DType::kFloat8E4M3) {
    k.set_row(page * spec.page_size + token, key.numbers);
    return;
  }
  const std::int64_t start = page * k.width();
  for (int i = 0; i < 128; ++i) k.set(start + token * 128 + i, key.numbers[i]);
  for (int i = 0; i < 4; ++i) {
    k.set_byte(start + spec.page_size * 128 + token * 4 + i,
               std::bit_cast<std::uint32_t>(key.scale) >> 8 * i & 0xFF);
  }
}

IndexArguments IndexCall::arguments(Device device) {
  IndexArguments arguments{q.on(device),
                           k.on(device),
                           weights.on(device),
                           {.k_scale = if_given(k_scale, device),
                            .starts = if_given(starts, device),
                            .ends = if_given(ends, device),
                            .block_table = if_given(block_table, device),
                            .q_starts = if_given(q_starts, device)}};
  if (spec.form != KeyForm::kFlat) {
    arguments.k =
        Pages{std::get<Tensor>(arguments.k),
              spec.dtype == DType::kFloat8E4M3 ? PageFormat::kFp8Index : PageFormat::kPlain,
              spec.page_size};
  }
  return arguments;
}

Array IndexCall::new_scores() {
  return {DType::kFloat32, per_query({spec.columns}),
          spec.any_layout ? result_layout(random_) : Layout::kContiguous, Array::Role::kResult};
}

Array IndexCall::new_picks() {
  return unwritten_picks(per_query({spec.top_k}),
                         spec.any_layout ? result_layout(random_) : Layout::kContiguous);
}

testing::AssertionResult IndexCall::are_right(const Array& scores) const {
  // Products of 16-bit numbers are exact in float32, so only the sums are rounded.
  const double relative_error = spec.dtype == DType::kFloat8E4M3 ? 0x1p-9 : 1e-5;
  for (std::int64_t row = 0; row < spec.rows(); ++row) {
    std::vector<std::vector<float>> heads(spec.heads);
    for (std::int64_t h = 0; h < spec.heads; ++h) heads[h] = q.row(row * spec.heads + h);
    const std::vector<float> row_weights = weights.row(row);
    const std::vector<float> actual = scores.row(row);
    for (std::int64_t column = 0; column < spec.columns; ++column) {
      double exact = -kInfinity;
      double magnitude = 0;
      if (sees(row, column) && keys_[sequence_of_[row] * spec.columns + column]) {
        const Key& key = *keys_[sequence_of_[row] * spec.columns + column];
        exact = 0;
        for (std::int64_t h = 0; h < spec.heads; ++h) {
          double dot = 0;
          double size = 0;
#pragma omp simd reduction(+ : dot, size)
          for (std::int64_t d = 0; d < spec.head_dim; ++d) {
            dot += double{heads[h][d]} * key.numbers[d];
            size += std::abs(double{heads[h][d]} * key.numbers[d]);
          }
          exact += double{key.scale} * row_weights[h] * std::max(dot, 0.0);
          magnitude += std::abs(key.scale * row_weights[h]) * size;
        }
      }
      if (actual[column] == exact ||
          std::abs(actual[column] - exact) <= relative_error * magnitude) {
        continue;
      }
      return testing::AssertionFailure() << "row " << row << ", column " << column << " scores "
                                         << actual[column] << ", expected " << exact;
    }
  }
  return testing::AssertionSuccess();
}

Array unwritten_picks(const Dims& shape, Layout layout) {
  Array picks(DType::kInt32, shape, layout, Array::Role::kResult);
  picks.poison();
  for (std::int64_t i = 0; i < picks.size(); ++i) picks.set_integer(i, kUnwrittenPick);
  return picks;
}

void run_index_scores(const IndexArguments& arguments, Array& scores) {
  const auto& [q, k, weights, options] = arguments;
  const Tensor result = scores.on(q.device);
  const GuardedWorkspace workspace(index_scores_workspace_bytes(q, k, weights, result, options));
  index_scores(q, k, weights, result, options, workspace.context());
  fetch_and_check_bounds(scores, workspace);
}

void run_select_tokens(const IndexArguments& arguments, Array& picks) {
  const auto& [q, k, weights, options] = arguments;
  const Tensor result = picks.on(q.device);
  const std::int64_t count = picks.width();
  const GuardedWorkspace workspace(
      select_tokens_workspace_bytes(q, k, weights, count, result, options));
  select_tokens(q, k, weights, count, result, options, workspace.context());
  fetch_and_check_bounds(picks, workspace);
}

void run_top_k(const Tensor& scores, const TopKOptions& options, Array& picks) {
  const Tensor result = picks.on(scores.device);
  const std::int64_t count = picks.width();
  const GuardedWorkspace workspace(top_k_workspace_bytes(scores, count, result, options));
  top_k(scores, count, result, options, workspace.context());
  fetch_and_check_bounds(picks, workspace);
}

testing::AssertionResult are_top_k(const Array& picks, const Array& scores, const Array& starts,
                                   const Array& ends) {
  for (std::int64_t row = 0; row < picks.rows(); ++row) {
    const std::vector<float> values = scores.row(row);
    std::vector<std::int64_t> best;
    for (std::int64_t column = 0; column < scores.width(); ++column) {
      if (values[column] > -kInfinity && in_window(starts, ends, row, column)) {
        best.push_back(column);
      }
    }
    std::ranges::stable_sort(best, [&](auto a, auto b) { return values[a] > values[b]; });
    best.resize(std::min<std::int64_t>(std::ssize(best), picks.width()));
    std::ranges::sort(best);
    best.resize(picks.width(), -1);
    for (std::int64_t i = 0; i < picks.width(); ++i) {
      const std::int64_t pick = picks.get_integer(row * picks.width() + i);
      if (pick == best[i]) continue;
      return testing::AssertionFailure()
             << "pick " << i << " of row " << row << " is " << pick << ", expected " << best[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace sparsetile::test
