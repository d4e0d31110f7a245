// merge_states: checks the arguments and picks the back end.

#include "core/checks.h"
#include "core/overlap.h"
#include "gpu/memory.h"
#include "merge/problem.h"

namespace sparsetile {
namespace {

constexpr Checks kCheck("merge_states");

struct NamedState {
  Argument out;
  Argument lse;
};

NamedState named_part(std::span<const AttentionState> parts, std::size_t position) {
  return {{"out", &parts[position].out, "parts", position},
          {"lse", &parts[position].lse, "parts", position}};
}

/// `first` is the `out` that sets the device, type and shape.
void check_state(const NamedState& state, const Argument& first) {
  kCheck.view(state.out, first);
  kCheck.floating(state.out);
  kCheck.dtype(state.out, first->dtype);
  if (state.out->rank() == 0) {
    kCheck.fail("{} has shape [], expected at least one dimension", to_string(state.out));
  }
  kCheck.shape(state.out, first->shape);
  kCheck.data(state.out);
  kCheck.view(state.lse, first);
  kCheck.dtype(state.lse, DType::kFloat32);
  kCheck.shape(state.lse, leading(first->shape));
  kCheck.data(state.lse);
}

void check_same_or_apart(const NamedState& merged, const NamedState& part) {
  if (!is_same_view(*merged.out.tensor, *part.out.tensor)) kCheck.apart(merged.out, part.out);
  if (!is_same_view(*merged.lse.tensor, *part.lse.tensor)) kCheck.apart(merged.lse, part.lse);
  kCheck.apart(merged.out, part.lse);
  kCheck.apart(merged.lse, part.out);
}

void check(std::span<const AttentionState> parts, const AttentionState& merged) {
  if (parts.empty()) kCheck.fail("there are 0 parts, expected at least 1");
  const Argument first = named_part(parts, 0).out;
  for (std::size_t i = 0; i < parts.size(); ++i) check_state(named_part(parts, i), first);
  const NamedState result{{"merged.out", &merged.out}, {"merged.lse", &merged.lse}};
  check_state(result, first);
  kCheck.writable(result.out);
  kCheck.writable(result.lse);
  kCheck.apart(result.lse, result.out);
  for (std::size_t i = 0; i < parts.size(); ++i) check_same_or_apart(result, named_part(parts, i));
}

}  // namespace

void merge_states(std::span<const AttentionState> parts, const AttentionState& merged,
                  const Context& context) {
  check(parts, merged);
  const merge::Problem problem{parts, merged};
  if (problem.rows() == 0) return;
  if (merged.out.device.type == DeviceType::kCpu) {
    merge::run_on_cpu(problem);
    return;
  }
  merge::run_on_gpu(problem, context);
  if (checks_values()) gpu::synchronize(merged.out.device.index, context.stream);
}

}  // namespace sparsetile
