#include "indexer/arguments.h"

#include <algorithm>
#include <vector>

#include "core/ragged.h"
#include "core/tensor.h"
#include "layout/host_view.h"

namespace sparsetile::indexer {
namespace {

const Tensor& data_of(const IndexKeys& keys) {
  const auto* pages = std::get_if<Pages>(&keys);
  return pages != nullptr ? pages->data : std::get<Tensor>(keys);
}

/// The values in row-major order.
std::vector<std::int64_t> read_integers(const Tensor& tensor, void* stream) {
  const layout::HostView view(tensor, stream);
  std::vector<std::int64_t> values(element_count(tensor.shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_integer(view->data, view->dtype, offset_of(view->shape, view->strides, i));
  }
  return values;
}

/// Only the entries that some window reaches count, since the others may hold anything.
void check_table_values(const Checks& check, const Scoring& scoring, void* stream) {
  const auto bounds = [&](const std::optional<Tensor>& bound, std::int64_t otherwise) {
    return bound ? read_integers(*bound, stream) : std::vector(scoring.rows(), otherwise);
  };
  const std::vector<std::int64_t> starts = bounds(scoring.windows.starts, 0);
  const std::vector<std::int64_t> ends = bounds(scoring.windows.ends, scoring.columns());
  const std::vector<std::int64_t> table = read_integers(*scoring.block_table, stream);
  std::optional<RaggedRows> ragged;
  if (scoring.q_starts) {
    const layout::HostView q_starts(*scoring.q_starts, stream);
    check_starts_values(check, {"q_starts", q_starts.operator->()}, scoring.rows());
    ragged.emplace(*q_starts.operator->(), scoring.rows());
  }
  const std::int64_t page_size = scoring.keys.page_size;
  for (std::int64_t row = 0; row < scoring.rows(); ++row) {
    const auto place = ragged ? ragged->place(row) : RowPlace{row / scoring.queries(), 0, 0};
    if (!place || starts[row] >= ends[row]) continue;
    for (std::int64_t entry = std::max<std::int64_t>(starts[row], 0) / page_size;
         entry * page_size < ends[row]; ++entry) {
      const std::int64_t page = table[place->sequence * scoring.block_table->shape[1] + entry];
      if (page < -1 || page >= scoring.keys.pages) {
        check.fail(
            "block_table holds {} at entry {} of sequence {}, expected -1 or one of {} pages", page,
            entry, place->sequence, scoring.keys.pages);
      }
    }
  }
}

}  // namespace

void check_pick_count(const Checks& check, std::string_view name, std::int64_t count) {
  if (count < 0) check.fail("{} is {}, expected at least 0", name, count);
  if (count > kMaxPicks) {
    check.fail<Unsupported>("{} is {}, expected at most {}", name, count, kMaxPicks);
  }
}

void check_columns(const Checks& check, std::int64_t columns) {
  if (columns > kMaxColumns) {
    check.fail<Unsupported>("a row has {} scores, expected at most {}", columns, kMaxColumns);
  }
}

void check_bound_shape(const Checks& check, const Argument& bound, const Dims& rows) {
  if (bound.tensor == nullptr) return;
  check.integer(bound);
  check.shape(bound, rows);
}

void check_bound_values(const Checks& check, const Argument& bound, std::int64_t columns,
                        void* stream) {
  if (bound.tensor == nullptr) return;
  const std::vector<std::int64_t> values = read_integers(*bound.tensor, stream);
  for (std::size_t row = 0; row < values.size(); ++row) {
    if (values[row] < 0 || values[row] > columns) {
      check.fail("{} holds {} for row {}, expected from 0 to {}", bound.name, values[row], row,
                 columns);
    }
  }
}

ScoringInputs::ScoringInputs(const Checks& check, const Tensor& q, const IndexKeys& k,
                             const Tensor& weights, const IndexerOptions& options)
    : check_(check),
      q_{"q", &q},
      k_{"k", &data_of(k)},
      weights_{"weights", &weights},
      k_scale_(optional_argument("k_scale", options.k_scale)),
      starts_(optional_argument("starts", options.starts)),
      ends_(optional_argument("ends", options.ends)),
      block_table_(optional_argument("block_table", options.block_table)),
      q_starts_(optional_argument("q_starts", options.q_starts)) {
  for (const Argument& argument : all()) {
    if (argument.tensor != nullptr) check.view(argument, q_);
  }
  if (!is_floating(q.dtype) && q.dtype != DType::kFloat8E4M3) {
    check.fail("q is {}, expected float8_e4m3fn, bfloat16, float16 or float32", to_string(q.dtype));
  }
  if (q.rank() != 3 && q.rank() != 4) {
    check.fail("q has shape {}, expected [T, H, D] or [B, S, H, D]", to_string(q.shape));
  }
  scoring_.q = batched(q);
  if (scoring_.heads() > kMaxHeads) {
    check.fail<Unsupported>("q has {} heads, expected at most {}", scoring_.heads(), kMaxHeads);
  }
  check.floating(weights_);
  check.shape(weights_, leading(q.shape));
  scoring_.weights = batched(weights);
  check_bound_shape(check, starts_, leading(weights.shape));
  check_bound_shape(check, ends_, leading(weights.shape));
  if (options.starts) scoring_.windows.starts = batched(*options.starts);
  if (options.ends) scoring_.windows.ends = batched(*options.ends);

  if (const auto* pages = std::get_if<Pages>(&k)) {
    add_pages(*pages);
    add_table();
  } else {
    add_flat_keys();
  }
  if (scoring_.keys.width != scoring_.head_dim()) {
    check.fail("k of shape {} has head size {}, expected {} as in q of shape {}",
               to_string(k_->shape), scoring_.keys.width, scoring_.head_dim(), to_string(q.shape));
  }
  check_columns(check, scoring_.columns());
}

Dims ScoringInputs::result_shape(std::int64_t width) const {
  Dims shape = weights_->shape;
  shape[shape.rank() - 1] = width;
  return shape;
}

Tensor ScoringInputs::result(const Argument& argument, DType dtype, std::int64_t width) const {
  check_.view(argument, q_);
  check_.dtype(argument, dtype);
  check_.shape(argument, result_shape(width));
  return batched(*argument.tensor);
}

void ScoringInputs::check_values(void* stream) const {
  check_bound_values(check_, starts_, scoring_.columns(), stream);
  check_bound_values(check_, ends_, scoring_.columns(), stream);
  if (scoring_.block_table) check_table_values(check_, scoring_, stream);
}

Tensor ScoringInputs::batched(const Tensor& tensor) const {
  return q_->rank() == 3 ? with_unit_axis(tensor, 0) : tensor;
}

void ScoringInputs::add_flat_keys() {
  for (const Argument& argument : {block_table_, q_starts_}) {
    if (argument.tensor != nullptr) {
      check_.fail("{} is given with flat keys, expected it only with pages", argument.name);
    }
  }
  if (q_->rank() != 3) {
    check_.fail("q has shape {}, expected [T, H, D] with flat keys", to_string(q_->shape));
  }
  check_.dtype(k_, q_->dtype);
  if (k_->rank() != 2) check_.fail("k has shape {}, expected [N, D]", to_string(k_->shape));
  const int bytes = size_of(k_->dtype);
  const auto byte_stride = [&](int axis, std::int64_t if_unused) {
    const bool used = k_->shape[axis] > 1 && element_count(k_->shape) > 0;
    return used ? k_->strides[axis] * bytes : if_unused;
  };
  scoring_.keys = {.data = static_cast<std::byte*>(k_->data),
                   .device = k_->device,
                   .dtype = k_->dtype,
                   .pages = 1,
                   .page_size = k_->shape[0],
                   .width = k_->shape[1],
                   .row_stride = byte_stride(0, 0),
                   .column_stride = byte_stride(1, bytes)};
  if (k_scale_.tensor == nullptr) return;
  check_.floating(k_scale_);
  check_.shape(k_scale_, {k_->shape[0]});
  scoring_.k_scale = *k_scale_.tensor;
}

void ScoringInputs::add_pages(const Pages& pages) {
  scoring_.keys = pages::describe(check_, k_.name, pages);
  const bool fp8 = q_->dtype == DType::kFloat8E4M3;
  const PageFormat expected = fp8 ? PageFormat::kFp8Index : PageFormat::kPlain;
  if (pages.format != expected) {
    check_.fail("k has {} pages, expected {} ones as q is {}", pages::name_of(pages.format),
                pages::name_of(expected), to_string(q_->dtype));
  }
  if (!fp8) check_.dtype(k_, q_->dtype);
  scoring_.keys.dtype = q_->dtype;
  if (k_scale_.tensor != nullptr) {
    check_.fail("k_scale is given with pages, expected it only with flat keys");
  }
}

void ScoringInputs::add_table() {
  if (block_table_.tensor == nullptr) {
    check_.fail("block_table is not given, expected [B, P] with pages");
  }
  const bool ragged = q_starts_.tensor != nullptr;
  if (ragged != (q_->rank() == 3)) {
    check_.fail("q has shape {}, expected {}", to_string(q_->shape),
                ragged ? "[T, H, D] with q_starts" : "[B, S, H, D] with pages and no q_starts");
  }
  const std::int64_t sequences = ragged ? check_starts_shape(check_, q_starts_) : q_->shape[0];
  check_.integer(block_table_);
  if (block_table_->rank() != 2 || block_table_->shape[0] != sequences) {
    check_.fail("block_table has shape {}, expected [{}, P]", to_string(block_table_->shape),
                sequences);
  }
  if (block_table_->shape[1] > kMaxColumns) {
    check_.fail<Unsupported>("block_table has shape {}, expected at most {} pages a sequence",
                             to_string(block_table_->shape), kMaxColumns);
  }
  scoring_.block_table = *block_table_.tensor;
  if (ragged) scoring_.q_starts = *q_starts_.tensor;
}

}  // namespace sparsetile::indexer
