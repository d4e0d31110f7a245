#include "mask/checks.h"

#include <algorithm>
#include <bit>
#include <list>

#include "core/tensor.h"
#include "layout/host_view.h"
#include "mask/kernels/range.h"

namespace sparsetile::mask {
namespace {

constexpr std::int64_t kSmallestSide = 16;
constexpr std::int64_t kLargestSide = 256;

void check_count(const Checks& check, std::string_view name, std::int64_t value, std::int64_t low,
                 std::int64_t high) {
  if (value < low) check.fail("the mask has {} {}, expected at least {}", value, name, low);
  if (value > high) {
    check.fail<Unsupported>("the mask has {} {}, expected at most {}", value, name, high);
  }
}

std::string_view table_name(std::string_view function) {
  return function == "mask" ? "a table of the mask function" : "a table of the score function";
}

}  // namespace

void check_shape(const Checks& check, const MaskShape& shape) {
  for (const std::int64_t side : {shape.block.rows, shape.block.columns}) {
    if (side < kSmallestSide || side > kLargestSide ||
        !std::has_single_bit(static_cast<u64>(side))) {
      check.fail("block is {} x {}, expected sides of 16, 32, 64, 128 or 256", shape.block.rows,
                 shape.block.columns);
    }
  }
  check_count(check, "sequences", shape.batch, 0, kMaxBatch);
  check_count(check, "heads", shape.heads, 0, kMaxHeads);
  check_count(check, "queries", shape.queries, 0, kMaxLength);
  check_count(check, "keys", shape.keys, 0, kMaxLength);
  const std::int64_t rows = (shape.queries + shape.block.rows - 1) / shape.block.rows;
  if (rows > 0 && shape.batch * shape.heads > kLargest32 / rows) {
    check.fail<Unsupported>("the mask has {} x {} x {} rows of blocks, expected at most {} in all",
                            shape.batch, shape.heads, rows, kLargest32);
  }
}

void check_lists(const Checks& check, const MaskShape& shape, const Tensor& lists) {
  check_shape(check, shape);
  const Argument argument{"lists", &lists};
  check.view(argument, argument);
  check.dtype(argument, DType::kInt32);
  check.shape(argument, {Layout(shape).bytes() / size_of(DType::kInt32)});
  if (lists.shape[0] > 0 && lists.strides[0] != 1) {
    check.fail("lists has stride {}, expected contiguous memory", lists.strides[0]);
  }
}

void check_list_memory(const Checks& check, const Tensor& lists) {
  check.data({"lists", &lists});
  if (lists.shape[0] > 0 && reinterpret_cast<std::uintptr_t>(lists.data) % alignof(RowSpan) != 0) {
    check.fail("lists starts at {}, expected memory aligned to {} bytes", lists.data,
               alignof(RowSpan));
  }
}

void check_tables(const Checks& check, std::string_view name, const Function& function,
                  const Argument& first) {
  for (const Tensor& table : function.tables()) {
    check.view({table_name(name), &table}, first);
    if (std::ranges::any_of(table.shape, [](std::int64_t extent) { return extent > kLargest32; })) {
      check.fail<Unsupported>("{} has shape {}, expected extents of at most {}", table_name(name),
                              to_string(table.shape), kLargest32);
    }
  }
}

void check_table_memory(const Checks& check, std::string_view name, const Function& function,
                        std::span<const Argument> results) {
  for (const Tensor& table : function.tables()) {
    const Argument argument{table_name(name), &table};
    if (element_count(table.shape) == 0) {
      check.fail("{} has shape {}, expected something to look up", argument.name,
                 to_string(table.shape));
    }
    check.data(argument);
    for (const Argument& result : results) check.apart(result, argument);
  }
}

void add_offset(const Checks& check, const QueryOffset& q_offset, const Argument& first,
                Batch& batch) {
  if (const auto* number = std::get_if<std::int64_t>(&q_offset)) {
    if (*number < -kMaxLength || *number > kMaxLength) {
      check.fail<Unsupported>("q_offset is {}, expected a magnitude of at most {}", *number,
                              kMaxLength);
    }
    batch.q_offset = *number;
  } else if (const auto* array = std::get_if<Tensor>(&q_offset)) {
    check.view({"q_offset", array}, first);
    check.integer({"q_offset", array});
    Tensor offsets = *array;
    if (offsets.rank() <= 1 && element_count(offsets.shape) == 1) {  // One for every sequence.
      offsets.shape = {batch.count};
      offsets.strides = {0};
    }
    check.shape({"q_offset", &offsets}, {batch.count});
    batch.q_offsets = offsets;
  }
}

std::vector<Sequence> check_values(const Checks& check, const Batch& batch, void* stream) {
  Batch host = batch;
  std::list<layout::HostView> views;
  const auto fetch = [&](std::optional<Tensor>& array, std::string_view name, std::int64_t low,
                         std::int64_t high, bool ascending) {
    if (!array) return;
    array = *views.emplace_back(*array, stream).operator->();
    for (std::int64_t i = 0; i < array->shape[0]; ++i) {
      const std::int64_t value = load_integer(array->data, array->dtype, i * array->strides[0]);
      if (value < low || value > high) {
        check.fail("{} holds {} at entry {}, expected from {} to {}", name, value, i, low, high);
      }
      if (ascending) low = value;
    }
  };
  fetch(host.q_starts, "q_starts", 0, batch.queries, true);
  fetch(host.kv_starts, "kv_starts", 0, batch.keys, true);
  fetch(host.kv_lengths, "kv_lengths", 0, batch.keys, false);
  fetch(host.q_offsets, "q_offset", -kMaxLength, kMaxLength, false);
  return sequences(host);
}

}  // namespace sparsetile::mask
