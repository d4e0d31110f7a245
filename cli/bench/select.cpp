// The token selection cases. Prefill takes the last queries of one causal sequence over flat keys,
// and decode one query for each sequence over shuffled pages.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "array.h"
#include "bench/random.h"
#include "bench/select_check.h"
#include "bench/workload.h"
#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/fp8.h"
#include "core/half.h"
#include "core/tensor.h"
#include "cpu/threads.h"
#include "sparsetile/indexer.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kHeads = 64;
constexpr std::int64_t kHeadDim = 128;
constexpr std::int64_t kPicks = 2048;
constexpr std::int64_t kPageSize = 64;
constexpr std::int64_t kPageNumbers = kPageSize * kHeadDim;
constexpr std::int64_t kFp8PageBytes = kPageNumbers + kPageSize * sizeof(float);
/// Queries times keys at the reduced size.
constexpr std::int64_t kReducedPrefillPairs = std::int64_t{1} << 22;
constexpr std::int64_t kReducedDecodePairs = std::int64_t{1} << 19;
constexpr std::int64_t kCheckedRows = 4;

enum Seed : std::uint8_t { kQuerySeed = 1, kKeySeed, kWeightSeed, kScaleSeed, kPageSeed, kRowSeed };

struct SelectShape {
  bool paged = false;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t heads = 0;
  std::int64_t picks = 0;
  DType dtype = DType::kFloat8E4M3;

  bool fp8() const { return dtype == DType::kFloat8E4M3; }
  std::int64_t table_width() const { return ceil_div(keys, kPageSize); }
  std::int64_t pages() const { return paged ? queries * table_width() : 0; }
  std::int64_t visible_keys(std::int64_t query) const {
    return paged ? keys : keys - queries + query + 1;
  }
  /// `[T, ...]` for flat keys, and `[B, 1, ...]` for pages.
  Dims per_query(std::vector<std::int64_t> rest) const {
    if (paged) rest.insert(rest.begin(), 1);
    rest.insert(rest.begin(), queries);
    return Dims(rest);
  }
};

float scale_of(std::int64_t slot) {
  return 1 + static_cast<float>(RandomStream(kScaleSeed).below(1024, slot)) / 4096;
}

std::vector<float> draw_floats(Seed seed, DType dtype, std::int64_t first, std::int64_t count) {
  std::vector<std::uint8_t> stored(count * size_of(dtype));
  RandomStream(seed).normal(dtype, first, count, stored.data());
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = dtype == DType::kFloat8E4M3 ? e4m3_to_float(stored[i])
                                            : load_float(stored.data(), dtype, i);
  }
  return values;
}

void fill_normal(Array& array, Seed seed) {
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    RandomStream(seed).normal(array.tensor().dtype, first, count, target);
  });
}

template <class T, class Value>
void fill_with(Array& array, const Value& value) {
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<T*>(target)[i] = static_cast<T>(value(first + i));
    }
  });
}

/// Bytes `first` to `first + count` of the FP8 pages.
void write_page_bytes(std::int64_t first, std::int64_t count, void* target) {
  std::vector<std::byte> page(kFp8PageBytes);
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t number = (first + done) / kFp8PageBytes;
    RandomStream(kKeySeed).normal(DType::kFloat8E4M3, number * kPageNumbers, kPageNumbers,
                                  page.data());
    for (std::int64_t token = 0; token < kPageSize; ++token) {
      const float scale = scale_of(number * kPageSize + token);
      std::memcpy(&page[kPageNumbers + token * sizeof scale], &scale, sizeof scale);
    }
    const std::int64_t from = (first + done) % kFp8PageBytes;
    const std::int64_t bytes = std::min(kFp8PageBytes - from, count - done);
    std::memcpy(static_cast<std::byte*>(target) + done, &page[from], bytes);
    done += bytes;
  }
}

Array make_keys(const SelectShape& shape, Device device) {
  if (shape.paged && shape.fp8()) {
    Array pages(DType::kUInt8, {shape.pages(), kFp8PageBytes}, device);
    pages.fill(write_page_bytes);
    return pages;
  }
  Array keys(shape.dtype,
             shape.paged ? Dims{shape.pages(), kPageSize, kHeadDim} : Dims{shape.keys, kHeadDim},
             device);
  fill_normal(keys, kKeySeed);
  return keys;
}

class Selection final : public Workload {
 public:
  Selection(const SelectShape& shape, Device device)
      : shape_(shape),
        q_(shape.dtype, shape.per_query({shape.heads, kHeadDim}), device),
        k_(make_keys(shape, device)),
        weights_(DType::kFloat32, shape.per_query({shape.heads}), device),
        ends_(DType::kInt32, shape.per_query({}), device),
        scales_(DType::kFloat32, {shape.paged ? 0 : shape.keys}, device),
        table_(DType::kInt32, {shape.paged ? shape.queries : 0, shape.table_width()}, device),
        picks_(DType::kInt32, shape.per_query({shape.picks}), device),
        pages_(shape.pages()),
        keys_(k_.tensor()),
        options_{.ends = ends_.tensor()} {
    std::iota(pages_.begin(), pages_.end(), 0);
    for (std::int64_t i = shape.pages() - 1; i > 0; --i) {
      std::swap(pages_[i], pages_[RandomStream(kPageSeed).below(i + 1, i)]);
    }
    fill_normal(q_, kQuerySeed);
    fill_normal(weights_, kWeightSeed);
    fill_with<std::int32_t>(ends_, [&](std::int64_t query) { return shape.visible_keys(query); });
    fill_with<float>(scales_, scale_of);
    fill_with<std::int32_t>(table_, [&](std::int64_t entry) { return pages_[entry]; });
    if (shape.paged) {
      keys_ =
          Pages{k_.tensor(), shape.fp8() ? PageFormat::kFp8Index : PageFormat::kPlain, kPageSize};
      options_.block_table = table_.tensor();
    } else if (shape.fp8()) {
      options_.k_scale = scales_.tensor();
    }
    workspace_ =
        Workspace(device, select_tokens_workspace_bytes(q_.tensor(), keys_, weights_.tensor(),
                                                        shape.picks, picks_.tensor(), options_));
  }

  std::string shape() const override {
    return fmt::format("{} {}, {} heads, top {} of {} keys, {}", shape_.queries,
                       shape_.paged ? "sequences" : "queries", shape_.heads, shape_.picks,
                       shape_.keys, to_string(shape_.dtype));
  }

  Work work() const override {
    double pairs = 0;
    for (std::int64_t query = 0; query < shape_.queries; ++query) {
      pairs += static_cast<double>(shape_.visible_keys(query));
    }
    const double vector_bytes = kHeadDim * size_of(shape_.dtype);
    const double key_bytes = vector_bytes + (shape_.fp8() ? sizeof(float) : 0);
    const double query_bytes =
        shape_.heads * (vector_bytes + sizeof(float)) + shape_.picks * sizeof(std::int32_t);
    return {pairs * 2 * shape_.heads * kHeadDim,
            (shape_.paged ? pairs : shape_.keys) * key_bytes + shape_.queries * query_bytes};
  }

  Limit limit(const CardRates& rates) const override {
    const double flops = shape_.fp8() ? rates.fp8_matmul_flops : rates.matmul_flops;
    return slower({work().flops / flops, "tensor cores"},
                  {work().bytes / rates.read_bytes, "memory"});
  }

  void run(void* stream) const override {
    select_tokens(q_.tensor(), keys_, weights_.tensor(), shape_.picks, picks_.tensor(), options_,
                  workspace_.context(stream));
  }

  void poison_results() override { picks_.poison(); }

  SpotCheck check() const override {
    const std::int64_t rows = std::min(kCheckedRows, shape_.queries);
    std::vector<SelectionVerdict> verdicts(rows);
    cpu::parallel_for(rows, cpu::thread_count(), [&](std::int64_t sample, int /*worker*/) {
      verdicts[sample] = check_selection_row(read_row(sampled_query(sample)), shape_.dtype);
    });
    SpotCheck check{static_cast<int>(rows), 0, {}};
    for (std::int64_t sample = 0; sample < rows && check.failure.empty(); ++sample) {
      check.worst_share = std::max(check.worst_share, verdicts[sample].share);
      if (verdicts[sample].failure.empty()) continue;
      check.failure = fmt::format("query {}: {}", sampled_query(sample), verdicts[sample].failure);
    }
    return check;
  }

 private:
  /// The first query, the last, then random ones.
  std::int64_t sampled_query(std::int64_t sample) const {
    return sample < 2 ? sample * (shape_.queries - 1)
                      : RandomStream(kRowSeed).below(shape_.queries, sample);
  }

  /// The inputs are drawn again, which is quicker than reading scattered pages back.
  SelectionRow read_row(std::int64_t query) const {
    const auto read_key = [this, query](std::int64_t position, std::span<double> key) {
      std::int64_t slot = position;
      if (shape_.paged) {
        slot = pages_[query * shape_.table_width() + position / kPageSize] * kPageSize +
               position % kPageSize;
      }
      const double scale = shape_.fp8() ? scale_of(slot) : 1;
      std::ranges::transform(draw_floats(kKeySeed, shape_.dtype, slot * kHeadDim, kHeadDim),
                             key.begin(), [&](float number) { return number * scale; });
    };
    const std::int64_t numbers = shape_.heads * kHeadDim;
    SelectionRow row{draw_floats(kQuerySeed, shape_.dtype, query * numbers, numbers),
                     weights_.read_floats(query * shape_.heads, shape_.heads),
                     shape_.visible_keys(query), read_key, std::vector<std::int32_t>(shape_.picks)};
    const std::vector<std::byte> picks = picks_.read(query * shape_.picks, shape_.picks);
    std::memcpy(row.picks.data(), picks.data(), picks.size());
    return row;
  }

  SelectShape shape_;
  Array q_;
  Array k_;
  Array weights_;
  Array ends_;
  Array scales_;
  Array table_;
  Array picks_;
  std::vector<std::int64_t> pages_;
  IndexKeys keys_;
  IndexerOptions options_;
  Workspace workspace_;
};

Case select_case(const std::string& name, bool paged, std::int64_t queries, std::int64_t keys) {
  const auto make = [=](Device device, Size size, const Overrides& overrides) {
    SelectShape shape{.paged = paged,
                      .keys = overrides.keys.value_or(keys),
                      .heads = overrides.heads.value_or(kHeads),
                      .picks = overrides.picks.value_or(kPicks),
                      .dtype = overrides.dtype.value_or(DType::kFloat8E4M3)};
    const std::int64_t reduced = (paged ? kReducedDecodePairs : kReducedPrefillPairs) / keys;
    const std::int64_t most = size == Size::kFull ? queries : std::min(queries, reduced);
    shape.queries = overrides.queries.value_or(paged ? most : std::min(most, shape.keys));
    if (!paged && shape.queries > shape.keys) {
      fail(name, "--queries is {}, expected at most the {} keys of the causal sequence",
           shape.queries, shape.keys);
    }
    return std::make_unique<Selection>(shape, device);
  };
  return {name, make};
}

}  // namespace

std::vector<Case> selection_cases() {
  return {select_case("select-prefill", false, 4096, 32768),
          select_case("select-prefill-long", false, 4096, 131072),
          select_case("select-decode-b1", true, 1, 131072),
          select_case("select-decode-b64", true, 64, 32768)};
}

}  // namespace sparsetile::cli
