// Attention by its definition, a row at a time. It uses nothing of the library's masks.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "attention/call.h"
#include "attention/rotation.h"
#include "support/accuracy.h"

namespace sparsetile::test::attn {
namespace {

/// Multiply-adds, beyond which only a sample of the rows is compared.
constexpr std::int64_t kWorkLimit = 8'000'000;

using Rows = std::vector<std::vector<float>>;

/// One head's keys and values, scaled and rotated. A key whose page does not exist is empty.
struct Stream {
  Rows keys, values;
};

/// A query of one head.
struct Query {
  std::int64_t b, h, index, position;
};

Stream stream_of(const Call& call, std::int64_t b, const Extent& extent, std::int64_t head) {
  const auto scaled = [&](std::vector<float> row, const Array& scale) {
    const float factor = scale.size() > 0 ? scale.get(head % scale.size()) : 1;
    for (float& number : row) number *= factor;
    return row;
  };
  Stream stream{Rows(extent.keys), Rows(extent.keys)};
  for (std::int64_t j = 0; j < extent.keys; ++j) {
    const std::int64_t row = call.key_row(b, extent, j, head);
    if (row < 0) continue;
    std::vector<float> key = call.k.row(row);
    if (call.spec.key.rotated) key = rotated(call, b, extent, j, key);
    stream.keys[j] = scaled(key, call.k_scale);
    stream.values[j] = scaled(call.v.row(row), call.v_scale);
  }
  return stream;
}

/// As the plain formula would hold it.
Stream in_input_type(const Key& key, Stream stream) {
  if (key.storage != Storage::kE4m3Pages) return stream;
  for (Rows* rows : {&stream.keys, &stream.values}) {
    for (std::vector<float>& row : *rows) {
      for (float& number : row) number = rounded_to(key.dtype, number);
    }
  }
  return stream;
}

std::int64_t place_in(std::int64_t index, std::int64_t extent) {
  return std::clamp<std::int64_t>(index < 0 ? index + extent : index, 0, extent - 1);
}

bool function_allows(const Call& call, const Query& query, std::int64_t kv) {
  const std::int64_t length = call.documents.width();
  const auto id = [&](std::int64_t at) {
    return call.documents.get_integer(query.b * length + place_in(at, length));
  };
  const bool in_gap = ((query.position - kv) % 3 + 3) % 3 == call.gaps.get_integer(query.h);
  return kv < call.prefix || (id(query.position) == id(kv) && !in_gap);
}

bool is_visible(const Call& call, const Query& query, std::int64_t kv) {
  const Case& spec = call.spec;
  if ((spec.causal || spec.window) && kv > query.position) return false;
  if (spec.window && query.position - kv >= *spec.window) return false;
  if (spec.key.score_function && kv % 29 == call.hidden) return false;
  const MaskShape& shape = call.mask_shape;
  if (spec.masking == Masking::kBuilt || spec.masking == Masking::kBlocks) {
    if (query.index >= shape.queries || kv >= shape.keys) return false;
  }
  if (spec.masking == Masking::kBlocks) {
    const std::int64_t plane = query.b % shape.batch * shape.heads + query.h % shape.heads;
    const std::int64_t row = plane * call.blocks_shape[2] + query.index / spec.block.rows;
    const std::int8_t kind = call.blocks[row * call.blocks_shape[3] + kv / spec.block.columns];
    if (kind != 1) return kind == 2;
  }
  return !spec.key.mask_function || function_allows(call, query, kv);
}

template <class Real>
Real logit_of(const Call& call, const Query& query, std::int64_t kv, Real product) {
  const Key& key = call.spec.key;
  Real x = product * (call.spec.scale ? *call.spec.scale : 1 / std::sqrt(Real(key.head_dim)));
  if (key.softcap) x = kSoftcap * std::tanh(x / kSoftcap);
  if (!key.score_function) return x;
  const std::int64_t distance = query.position - kv;
  const std::int64_t width = call.biases.width();
  return x * Real(1.25) -
         std::ldexp(Real(std::min<std::int64_t>(std::abs(distance), 500)),
                    -static_cast<int>(query.h) - 5) +
         call.biases.get(query.h * width + place_in(distance, width));
}

template <class Real>
struct Attended {
  std::vector<Real> out;
  Real lse;
};

/// `round` is applied wherever the plain formula would store the input type.
template <class Real, class Round>
Attended<Real> attend(const Call& call, const Query& query, const std::vector<float>& q,
                      const Stream& stream, const std::vector<std::int64_t>& visible,
                      const Round& round) {
  const auto& [keys, values] = stream;
  const Real sink = call.spec.sink ? call.sink.get(query.h) : -kInfinity;
  Attended<Real> result{std::vector<Real>(call.spec.key.value_dim), sink};
  if (visible.empty() || sink == kInfinity) return result;
  std::vector<Real> logits;
  for (const std::int64_t kv : visible) {
    Real product = 0;
    for (std::size_t i = 0; i < q.size(); ++i) product += Real(q[i]) * keys[kv][i];
    logits.push_back(round(logit_of<Real>(call, query, kv, round(product))));
  }
  const Real largest = std::max(std::ranges::max(logits), sink);
  Real total = std::exp(sink - largest);
  for (const Real logit : logits) total += std::exp(logit - largest);
  result.lse = largest + std::log(total);
  for (std::size_t j = 0; j < visible.size(); ++j) {
    const Real weight = round(std::exp(logits[j] - largest) / total);
    for (std::size_t i = 0; i < result.out.size(); ++i)
      result.out[i] += weight * values[visible[j]][i];
  }
  for (Real& value : result.out) value = round(value);
  return result;
}

class Comparison {
 public:
  explicit Comparison(const Call& call)
      : call_(call), spec_(call.spec), accuracy_(spec_.key.dtype), owned_(call.lse.size()) {}

  void add_sequence(std::int64_t b, const Extent& extent, std::int64_t step) {
    for (std::int64_t group = 0; group < spec_.kv_heads; ++group) {
      const Stream stream = stream_of(call_, b, extent, group);
      const Stream rounded = in_input_type(spec_.key, stream);
      for (std::int64_t n = 0; n < extent.queries * spec_.group_heads; ++n) {
        const std::int64_t i = n / spec_.group_heads;
        const std::int64_t h = group * spec_.group_heads + n % spec_.group_heads;
        const std::int64_t row = (extent.q_begin + i) * spec_.heads() + h;
        owned_[row] = true;
        if (i == 0 || i == extent.queries - 1 || Random(row).one_in(step)) {
          compare(row, {b, h, i, extent.q_offset + i}, stream, rounded);
        } else if (std::isnan(call_.lse.get(row)) ||
                   !std::ranges::all_of(call_.out.row(row),
                                        [](float x) { return std::isfinite(x); })) {
          complain(row, "is not finite");
        }
      }
    }
  }

  /// Padding must come out as rows that see no key.
  testing::AssertionResult result() {
    for (std::int64_t row = 0; row < call_.lse.size(); ++row) {
      if (!owned_[row]) compare(row, {0, row % spec_.heads(), 0, 0}, {}, {});
    }
    if (!complaint_.empty()) return testing::AssertionFailure() << complaint_;
    return accuracy_.holds();
  }

 private:
  void compare(std::int64_t row, const Query& query, const Stream& stream, const Stream& rounded) {
    std::vector<std::int64_t> visible;
    for (std::int64_t kv = 0; kv < std::ssize(stream.keys); ++kv) {
      if (!stream.keys[kv].empty() && is_visible(call_, query, kv)) visible.push_back(kv);
    }
    const std::vector<float> q = call_.q.row(row);
    const auto exact = attend<double>(call_, query, q, stream, visible, [](double x) { return x; });
    const auto plain = attend<float>(call_, query, q, rounded, visible,
                                     [&](float x) { return rounded_to(spec_.key.dtype, x); });
    if (!is_close_logarithm(call_.lse.get(row), exact.lse)) {
      complain(row, fmt::format("has lse {}, expected {} over {} keys", call_.lse.get(row),
                                exact.lse, visible.size()));
    }
    const std::vector<float> out = call_.out.row(row);
    if ((visible.empty() || exact.lse == kInfinity) && out != std::vector<float>(out.size())) {
      complain(row, "is not zero");
    }
    for (std::size_t i = 0; i < out.size(); ++i) {
      accuracy_.add(row * out.size() + i, out[i], plain.out[i], exact.out[i]);
    }
  }

  void complain(std::int64_t row, const std::string& text) {
    if (!complaint_.empty()) return;
    complaint_ =
        fmt::format("row {} of q, head {} {}", row / spec_.heads(), row % spec_.heads(), text);
  }

  const Call& call_;
  const Case& spec_;
  Accuracy accuracy_;
  std::vector<bool> owned_;
  std::string complaint_;
};

}  // namespace

testing::AssertionResult matches_reference(const Call& call) {
  if (!call.out.is_poison_outside() || !call.lse.is_poison_outside()) {
    return testing::AssertionFailure() << "wrote outside a result";
  }
  const std::vector<Extent> extents = call.extents();
  std::int64_t work = 0;
  for (const Extent& extent : extents) work += extent.queries * extent.keys;
  work *= call.spec.heads() * (call.spec.key.head_dim + call.spec.key.value_dim);
  Comparison comparison(call);
  for (std::int64_t b = 0; b < std::ssize(extents); ++b) {
    comparison.add_sequence(b, extents[b], call.check_every_row ? 1 : 1 + work / kWorkLimit);
  }
  return comparison.result();
}

}  // namespace sparsetile::test::attn
