#include "attention/page_checks.h"

#include <cmath>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "layout/host_view.h"

namespace sparsetile::attn {

void add_pages(const Checks& check, const Argument& block_table, Problem& problem) {
  check.integer(block_table);
  if (block_table->rank() != 2 || block_table->shape[0] != problem.batch.count) {
    check.fail("block_table has shape {}, expected [{}, P]: a row for each sequence",
               to_string(block_table->shape), problem.batch.count);
  }
  if (problem.page_size() == 0) {
    check.fail("k of shape {} has page size 0, expected at least 1", to_string(problem.k.shape));
  }
  const std::int64_t columns = block_table->shape[1];
  if (columns > mask::kMaxLength / problem.page_size()) {
    check.fail<Unsupported>(
        "block_table has {} pages of {} keys a sequence, expected at most {} keys", columns,
        problem.page_size(), mask::kMaxLength);
  }
  problem.block_table = *block_table.tensor;
  problem.batch.keys = problem.pages() == 0 ? 0 : columns * problem.page_size();
}

std::optional<Tensor> checked_scale(const Checks& check, const Argument& scale,
                                    const Problem& problem) {
  if (scale.tensor == nullptr) return std::nullopt;
  if (problem.k.dtype != DType::kFloat8E4M3) {
    check.fail("{} is given with k and v of {}, expected it only with pages of {}", scale.name,
               to_string(problem.k.dtype), to_string(DType::kFloat8E4M3));
  }
  check.floating(scale);
  Tensor by_head = *scale.tensor;
  if (element_count(by_head.shape) == 1) {
    by_head.shape = {problem.kv_heads()};
    by_head.strides = {0};
  }
  if (by_head.shape != Dims{problem.kv_heads()}) {
    check.fail("{} has shape {}, expected one number or [{}]", scale.name, to_string(scale->shape),
               problem.kv_heads());
  }
  return by_head;
}

void add_rotation(const Checks& check, const KeyRotation& rotation, Problem& problem) {
  if (!problem.paged()) check.fail("block_table is not given, expected it with a rotation");
  const Argument q{"q", &problem.q};
  const Argument frequencies{"frequencies", &rotation.frequencies};
  const Argument places{"places", &rotation.places};
  check.view(frequencies, q);
  check.view(places, q);
  check.dtype(frequencies, DType::kFloat32);
  check.dtype(places, DType::kInt32);
  check.shape(places, {problem.batch.count, 2});
  if (frequencies->rank() != 2 || frequencies->shape[0] != problem.batch.count ||
      frequencies->shape[1] < 1 || frequencies->shape[1] > problem.head_dim() / 2) {
    check.fail("frequencies has shape {}, expected [{}, from 1 to {}]",
               to_string(frequencies->shape), problem.batch.count, problem.head_dim() / 2);
  }
  if (rotation.positions) {
    if (!problem.ragged()) check.fail("positions is given, expected it only with a flat q");
    const Argument positions{"positions", &*rotation.positions};
    check.view(positions, q);
    check.dtype(positions, DType::kInt32);
    check.shape(positions, {problem.queries()});
  }
  if (!std::isfinite(rotation.factor)) {
    check.fail("the rotation's factor is {}, expected a finite number", rotation.factor);
  }
  problem.rotation = rotation;
}

void check_page_numbers(const Checks& check, const Problem& problem,
                        std::span<const mask::Sequence> sequences, void* stream) {
  const layout::HostView table(*problem.block_table, stream);
  for (std::int64_t b = 0; b < std::ssize(sequences); ++b) {
    const std::int64_t columns = ceil_div(sequences[b].keys, problem.page_size());
    for (std::int64_t column = 0; column < columns; ++column) {
      const std::int64_t page = integer_at(*table, b, column);
      if (page >= -1 && page < problem.pages()) continue;
      check.fail("block_table holds {} at entry {} for sequence {}, expected -1 or one of {} pages",
                 page, column, b, problem.pages());
    }
  }
}

}  // namespace sparsetile::attn
