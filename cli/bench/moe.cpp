// dispatch-* and combine-*: 8 ranks as 2 nodes on one device. They share its memory and
// no link is crossed, so the times say what the kernels cost, and nothing of a network.

#include "sparsetile/moe.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <set>

#include "array.h"
#include "bench/random.h"
#include "bench/workload.h"
#include "core/fp8.h"
#include "core/tensor.h"
#include "gpu/launch.h"
#include "gpu/peers.h"
#include "gpu/staging.h"
#include "gpu/timing.h"
#include "sparsetile/error.h"

namespace sparsetile::cli {
namespace {

constexpr int kRanks = 8;
constexpr int kNodeRanks = 4;
constexpr int kLocalExperts = 32;
constexpr std::int64_t kWidth = 7168;
constexpr std::int64_t kScales = kWidth / 128;

struct LayerShape {
  /// Of each rank.
  std::int64_t tokens;
  std::int64_t top_k;
  DType dtype;
  /// Otherwise an FP8 dispatch is timed.
  bool combines;
};

template <class T>
void fill_from(Array& array, const std::vector<T>& values) {
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    std::copy_n(&values[first], count, static_cast<T*>(target));
  });
}

template <class T>
T element(const Array& array, std::int64_t index) {
  return *reinterpret_cast<const T*>(array.read(index, 1).data());
}

/// Each token's experts are distinct, and all are as likely.
std::vector<std::int32_t> draw_experts(const LayerShape& shape, int rank) {
  const RandomStream random(100 + rank);
  std::vector<std::int32_t> ids;
  for (std::uint64_t draw = 0; std::ssize(ids) < shape.tokens * shape.top_k; ++draw) {
    const auto id = static_cast<std::int32_t>(random.below(kRanks * kLocalExperts, draw));
    if (std::find(ids.end() - std::ssize(ids) % shape.top_k, ids.end(), id) == ids.end()) {
      ids.push_back(id);
    }
  }
  return ids;
}

/// A rank and its arrays. Its experts return their rows.
struct Member {
  Member(moe::Rank own, const LayerShape& shape, Device device)
      : rank(std::move(own)),
        experts(draw_experts(shape, rank.index())),
        x(shape.dtype, {shape.tokens, kWidth}, device),
        ids(DType::kInt32, {shape.tokens, shape.top_k}, device),
        weights(DType::kFloat32, {shape.tokens, shape.top_k}, device),
        rows(shape.combines ? shape.dtype : DType::kFloat8E4M3, {rank.capacity(), kWidth}, device),
        scales(DType::kFloat32, {kScales, rank.capacity()}, device),
        starts(DType::kInt32, {kLocalExperts}, device),
        ends(DType::kInt32, {kLocalExperts}, device),
        routes(DType::kInt32, {rank.route_words()}, device),
        out(shape.dtype, {shape.tokens, kWidth}, device) {
    for (Array* array : {&x, &weights}) {
      array->fill([&](std::int64_t first, std::int64_t count, void* target) {
        RandomStream(2 * rank.index() + (array == &x ? 0 : 1))
            .normal(array->tensor().dtype, first, count, target);
      });
    }
    fill_from(ids, experts);
    if (device.type == DeviceType::kCuda) stream.emplace(device.index);
  }

  Context context() const { return {stream ? stream->handle() : nullptr}; }

  void dispatch() {
    moe::Dispatched got{rows.tensor(), starts.tensor(), ends.tensor(), routes.tensor()};
    if (got.rows.dtype == DType::kFloat8E4M3) {
      got.scales = {scales.tensor().data,
                    DType::kFloat32,
                    {rank.capacity(), kScales},
                    {1, rank.capacity()},
                    got.rows.device};
    }
    rank.dispatch({x.tensor(), ids.tensor(), weights.tensor()}, got, context());
  }

  void combine() { rank.combine(rows.tensor(), routes.tensor(), out.tensor(), context()); }

  moe::Rank rank;
  std::vector<std::int32_t> experts;
  Array x, ids, weights, rows, scales, starts, ends, routes, out;
  std::optional<gpu::Stream> stream;
};

class ExpertLayer : public Workload {
 public:
  ExpertLayer(const LayerShape& shape, Device device) : shape_(shape), device_(device) {
    const std::int64_t entries = shape.tokens * shape.top_k;
    moe::GroupOptions options{.experts = std::int64_t{kRanks} * kLocalExperts,
                              .hidden = kWidth,
                              .top_k = shape.top_k,
                              .max_tokens = shape.tokens,
                              .dtype = shape.dtype,
                              .device = device,
                              .capacity = entries + entries / 8 + 128,
                              .fp8_only = !shape.combines};
    for (int rank = 0; rank < kRanks; ++rank) options.nodes.push_back(rank / kNodeRanks);
    if (shape.top_k > options.experts) throw InvalidArgument("bench: --picks is above 256 experts");
    for (moe::Rank& rank : moe::local_group(kRanks, options)) {
      members_.emplace_back(std::move(rank), shape, device);
    }
    if (shape.combines) run_on_threads(&Member::dispatch);
  }

  std::string shape() const override {
    return fmt::format("8 ranks on one {} as 2 nodes, {} tokens of {} each, top {} of {}, {}",
                       device_.type == DeviceType::kCuda ? "card" : "CPU", shape_.tokens, kWidth,
                       shape_.top_k, kRanks * kLocalExperts,
                       to_string(members_[0].rows.tensor().dtype));
  }

  /// Each hop reads and writes its rows once.
  Work work() const override {
    double to_nodes = 0;
    double to_ranks = 0;
    for (const Member& member : members_) {
      for (std::int64_t token = 0; token < shape_.tokens; ++token) {
        std::set<int> nodes;
        std::set<int> ranks;
        for (const int expert :
             std::span(member.experts).subspan(token * shape_.top_k, shape_.top_k)) {
          ranks.insert(expert / kLocalExperts);
          nodes.insert(expert / kLocalExperts / kNodeRanks);
        }
        to_nodes += static_cast<double>(nodes.size());
        to_ranks += static_cast<double>(ranks.size());
      }
    }
    const auto tokens = static_cast<double>(kRanks * shape_.tokens);
    const auto entries = tokens * static_cast<double>(shape_.top_k);
    const double plain = kWidth * size_of(shape_.dtype);
    return {.bytes = shape_.combines
                         ? plain * (entries + 2 * to_ranks + 2 * to_nodes + tokens)
                         : plain * tokens + (kWidth + 4 * kScales) * (2 * to_nodes + entries)};
  }

  Limit limit(const CardRates& rates) const override {
    return {work().bytes / rates.copied_bytes, "memory"};
  }

  void run(void* stream) const override {
    const auto call = shape_.combines ? &Member::combine : &Member::dispatch;
    if (device_.type == DeviceType::kCpu) return run_on_threads(call);
    const gpu::DeviceScope scope(device_.index);
    if (!gpu::is_capturing(stream)) return run_on_threads(call);
    // Each rank is a branch of the graph.
    gpu::Event event(device_.index);
    event.record(stream);
    for (Member& member : members_) event.precede(member.context().stream);
    for (Member& member : members_) {
      (member.*call)();
      event.record(member.context().stream);
      event.precede(stream);
    }
  }

  void poison_results() override {
    for (Member& member : members_) (shape_.combines ? member.out : member.rows).poison();
  }

  SpotCheck check() const override {
    SpotCheck result;
    for (int rank = 0; rank < kRanks; ++rank) {
      for (const std::int64_t token : {std::int64_t{0}, shape_.tokens / 2, shape_.tokens - 1}) {
        const double share =
            shape_.combines ? error_of_sum(rank, token) : error_of_row(rank, token);
        ++result.rows;
        result.worst_share = std::max(result.worst_share, share);
        if (!(share <= 1))
          result.failure = fmt::format("token {} of rank {} is wrong", token, rank);
      }
    }
    return result;
  }

 private:
  void run_on_threads(void (Member::*call)()) const {
    std::vector<std::future<void>> runs;
    runs.reserve(members_.size());
    for (Member& member : members_) {
      runs.push_back(std::async(std::launch::async, [&member, call] {
        (member.*call)();
        member.rank.check(member.context());
      }));
    }
    for (std::future<void>& done : runs) done.get();
  }

  /// The largest share of its allowance that an error has; NaN if any is.
  static double worst_share(const std::function<double(std::int64_t column)>& share) {
    double worst = 0;
    for (std::int64_t column = 0; column < kWidth && !std::isnan(worst); ++column) {
      worst = std::max(share(column), worst);
    }
    return worst;
  }

  /// The token's copy for its first expert may be rounded once to e4m3.
  double error_of_row(int source, std::int64_t token) const {
    const int expert = members_[source].experts[token * shape_.top_k];
    const Member& home = members_[expert / kLocalExperts];
    std::int64_t row = element<std::int32_t>(home.starts, expert % kLocalExperts);
    for (int rank = 0; rank <= source; ++rank) {
      const std::int64_t earlier = (rank < source ? shape_.tokens : token) * shape_.top_k;
      row += std::ranges::count(std::span(members_[rank].experts).first(earlier), expert);
    }
    const std::vector<float> x = members_[source].x.read_floats(token * kWidth, kWidth);
    const std::vector<std::byte> codes = home.rows.read(row * kWidth, kWidth);
    float scale = 0;
    return worst_share([&](std::int64_t i) {
      if (i % 128 == 0) scale = element<float>(home.scales, i / 128 * home.rank.capacity() + row);
      return std::abs(e4m3_to_float(static_cast<std::uint8_t>(codes[i])) * scale - x[i]) /
             (0x1p-4 * std::abs(x[i]) + 0x1p-10 * scale);
    });
  }

  /// Three roundings are allowed, of sums no larger than the terms' magnitudes.
  double error_of_sum(int rank, std::int64_t token) const {
    const Member& member = members_[rank];
    double weight = 0;
    double magnitude = 0;
    for (const float own : member.weights.read_floats(token * shape_.top_k, shape_.top_k)) {
      weight += own;
      magnitude += std::abs(own);
    }
    const std::vector<float> x = member.x.read_floats(token * kWidth, kWidth);
    const std::vector<float> got = member.out.read_floats(token * kWidth, kWidth);
    const double rounding = shape_.dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-11;
    return worst_share([&](std::int64_t i) {
      return std::abs(got[i] - weight * x[i]) /
             (3 * rounding * magnitude * std::abs(x[i]) + 0x1p-21);
    });
  }

  LayerShape shape_;
  Device device_;
  mutable std::deque<Member> members_;
};

Case layer_case(std::string name, bool combines, std::int64_t tokens) {
  return {std::move(name), [=](Device device, Size size, const Overrides& overrides) {
            const LayerShape shape{
                .tokens = overrides.queries.value_or(size == Size::kFull ? tokens : tokens / 32),
                .top_k = overrides.picks.value_or(8),
                .dtype = overrides.dtype.value_or(DType::kBFloat16),
                .combines = combines};
            return std::make_unique<ExpertLayer>(shape, device);
          }};
}

}  // namespace

std::vector<Case> moe_cases() {
  return {layer_case("dispatch-decode", false, 128), layer_case("combine-decode", true, 128),
          layer_case("dispatch-prefill", false, 4096), layer_case("combine-prefill", true, 4096)};
}

}  // namespace sparsetile::cli
