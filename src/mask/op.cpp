// The making of a BlockMask: checks the arguments and picks the back end.

#include <array>

#include "core/arithmetic.h"
#include "core/tensor.h"
#include "gpu/memory.h"
#include "gpu/view.h"
#include "mask/checks.h"
#include "mask/program.h"

namespace sparsetile {
namespace {

mask::Build describe(const Checks& check, const MaskShape& shape, const Tensor& lists) {
  mask::check_lists(check, shape, lists);
  mask::check_list_memory(check, lists);
  return {.device = lists.device,
          .blocks = mask::Layout(shape).in(lists.data),
          .planes = {static_cast<i32>(shape.batch), static_cast<i32>(shape.heads), 1, 1},
          .batch = {.count = shape.batch, .queries = shape.queries, .keys = shape.keys}};
}

void run(const Checks& check, const mask::Build& build, const Context& context) {
  const bool checking = checks_values();
  if (checking) mask::check_values(check, build.batch, context.stream);
  mask::run(build, context.stream);
  if (checking && build.device.type != DeviceType::kCpu) {
    gpu::synchronize(build.device.index, context.stream);
  }
}

}  // namespace

std::int64_t block_mask_words(const MaskShape& shape) {
  mask::check_shape(Checks("block_mask"), shape);
  return mask::Layout(shape).bytes() / size_of(DType::kInt32);
}

BlockMask block_mask(const MaskFunction& function, const MaskShape& shape, const Tensor& lists,
                     const QueryOffset& q_offset, const Context& context) {
  constexpr Checks kCheck("block_mask");
  mask::Build build = describe(kCheck, shape, lists);
  const Argument result{"the mask", &lists};
  mask::check_tables(kCheck, "mask", function, result);
  mask::add_offset(kCheck, q_offset, result, build.batch);
  if (build.batch.q_offsets) {
    kCheck.memory(std::array{Argument{"q_offset", &*build.batch.q_offsets}}, {&result, 1});
  }
  if (build.rows() > 0 && shape.keys > 0) {
    mask::check_table_memory(kCheck, "mask", function, {&result, 1});
  }
  build.function = &function;
  mask::Planes& planes = build.planes;
  if (build.rows() > 0) {
    if (!mask::varies_by_sequence(function, build.batch))
      std::swap(planes.batch, planes.batch_copies);
    if (!function.program().reads(mask::kHead)) std::swap(planes.heads, planes.head_copies);
  }
  run(kCheck, build, context);
  const bool has_offset = !std::holds_alternative<std::monostate>(q_offset);
  return {shape, lists, function, has_offset ? q_offset : shape.keys - shape.queries, true};
}

BlockMask block_mask_from_blocks(const Tensor& blocks, const MaskShape& shape, const Tensor& lists,
                                 const std::optional<MaskFunction>& function,
                                 const Context& context) {
  constexpr Checks kCheck("block_mask_from_blocks");
  mask::Build build = describe(kCheck, shape, lists);
  const Argument given{"blocks", &blocks};
  const Argument result{"the mask", &lists};
  kCheck.view(given, result);
  if (blocks.dtype != DType::kBool && blocks.dtype != DType::kInt8) {
    kCheck.fail("blocks is {}, expected bool, or int8 as to_blocks gives", to_string(blocks.dtype));
  }
  kCheck.shape(given, {shape.batch, shape.heads, build.blocks.rows,
                       ceil_div(shape.keys, shape.block.columns)});
  kCheck.memory({&given, 1}, {&result, 1});
  if (function) mask::check_tables(kCheck, "mask", *function, result);
  const mask::Kind visited = function ? mask::Kind::kPartial : mask::Kind::kFull;
  build.given = {gpu::make_view<4>(blocks),
                 blocks.dtype == DType::kInt8 ? mask::Kind::kFull : visited, visited};
  run(kCheck, build, context);
  return {shape, lists, function};
}

}  // namespace sparsetile
