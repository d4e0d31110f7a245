// Rope: checks the arguments and picks the back end.

#include <algorithm>
#include <array>

#include "core/checks.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "gpu/launch.h"
#include "gpu/view.h"
#include "mask/kernels/captures.h"
#include "rope/move.h"
#include "rope/spectrum.h"

namespace sparsetile {
namespace {

constexpr Checks kCheck("apply_rope");

void check_call(const Argument& x, const Argument& positions, const Argument& out,
                std::int64_t head_dim) {
  for (const Argument& argument : {x, positions, out}) kCheck.view(argument, x);
  kCheck.floating(x);
  if (x->rank() != 3 || x->shape[2] != head_dim) {
    kCheck.fail("x has shape {}, expected [T, H, {}]", to_string(x->shape), head_dim);
  }
  if (x->shape[0] > mask::kMaxLength || x->shape[1] > mask::kMaxHeads) {
    kCheck.fail<Unsupported>("x has shape {}, expected at most {} tokens and {} heads",
                             to_string(x->shape), mask::kMaxLength, mask::kMaxHeads);
  }
  kCheck.integer(positions);
  kCheck.shape(positions, {x->shape[0]});
  kCheck.dtype(out, x->dtype);
  kCheck.shape(out, x->shape);
  const Argument other = is_same_view(*x.tensor, *out.tensor) ? Argument{} : x;
  kCheck.memory(std::array{other, positions}, {&out, 1});
}

void apply_on_cpu(const rope::Move& move, const rope::Spectrum& spectrum, const Tensor& positions,
                  i64 length) {
  if (length < 0) {
    std::int64_t last = 0;
    for (std::int64_t i = 0; i < move.tokens; ++i) last = std::max(last, integer_at(positions, i));
    length = rope::length_after(last);
  }
  const rope::Frequencies frequencies(spectrum, length);
  std::array<u64, rope::kMaxPairs> table{};
  frequencies.for_each(0, 1, [&](i32 pair, u64 frequency) { table[pair] = frequency; });
  rope::move_on_cpu(move, {table.data(), nullptr, 0});
}

}  // namespace

rope::Part rope::part_between(const Tensor& source, const Tensor& target, bool rotates) {
  Part part{};
  part.source = gpu::make_view<3>(source);
  part.target = gpu::make_view<3>(target);
  part.heads = static_cast<i32>(source.shape[1]);
  part.columns = static_cast<i32>(source.shape[2]);
  part.rotates = rotates;
  return part;
}

Rope::Rope(std::int64_t head_dim, const RopeParameters& parameters, const RopeOptions& options)
    : head_dim_(head_dim),
      spectrum_(std::make_shared<const rope::Spectrum>(
          rope::make_spectrum(head_dim, parameters, options))) {}

void Rope::apply(const Tensor& x, const Tensor& positions, const Tensor& out,
                 std::optional<std::int64_t> length, const Context& context) const {
  check_call({"x", &x}, {"positions", &positions}, {"out", &out}, head_dim_);
  if (length && *length < 0) kCheck.fail("length is {}, expected at least 0", *length);
  if (element_count(x.shape) == 0) return;
  const rope::Move move{.parts = {rope::part_between(x, out, true)},
                        .tokens = static_cast<i32>(x.shape[0]),
                        .real_tokens = nullptr,
                        .pairing = spectrum_->pairing,
                        .positions = gpu::make_view<1>(positions)};
  const i64 known = spectrum_->stretch == rope::Stretch::kNone ? 0 : length.value_or(-1);
  if (x.device.type == DeviceType::kCpu) {
    apply_on_cpu(move, *spectrum_, positions, known);
    return;
  }
  const gpu::DeviceScope scope(x.device.index);
  rope::apply_on_gpu(move, *spectrum_, known, x.device.index, context.stream);
}

}  // namespace sparsetile
