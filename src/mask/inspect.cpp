// What the host can learn of a BlockMask: its blocks, its density and a picture.

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/overlap.h"
#include "core/tensor.h"
#include "gpu/memory.h"
#include "layout/host_view.h"
#include "mask/checks.h"

namespace sparsetile {
namespace {

/// The most cells along each side of a picture.
constexpr std::int64_t kPictureSide = 32;

const Tensor& checked_lists(const Checks& check, const BlockMask& mask) {
  mask::check_lists(check, mask.shape, mask.lists);
  mask::check_list_memory(check, mask.lists);
  return mask.lists;
}

struct HostLists {
  layout::HostView view;
  mask::Layout layout;
  mask::Blocks blocks;
  std::int64_t columns;

  HostLists(const Checks& check, const BlockMask& mask, const Context& context)
      : view(checked_lists(check, mask), context.stream),
        layout(mask.shape),
        blocks(layout.in(view->data)),
        columns(ceil_div(mask.shape.keys, mask.shape.block.columns)) {}

  double density() const {
    std::int64_t visited = 0;
    for (std::int64_t at = 0; at < layout.rows; ++at) visited += mask::span_of(blocks, at).count;
    return visited == 0 ? 0
                        : static_cast<double>(visited) / static_cast<double>(layout.rows * columns);
  }

  /// The square of `side` blocks from a corner: empty or full only if all of them are.
  std::string_view cell(std::int64_t top, std::int64_t left, std::int64_t side) const {
    constexpr std::array<std::string_view, 3> kShades{". ", "+ ", "# "};
    const mask::Kind kind = mask::kind_of(blocks, top, left);
    for (std::int64_t row = top; row < std::min<std::int64_t>(top + side, blocks.rows); ++row) {
      for (std::int64_t column = left; column < std::min(left + side, columns); ++column) {
        if (mask::kind_of(blocks, row, column) != kind) return kShades[1];
      }
    }
    return kShades[static_cast<int>(kind)];
  }
};

}  // namespace

void to_blocks(const BlockMask& mask, const Tensor& blocks, const Context& context) {
  constexpr Checks kCheck("to_blocks");
  const HostLists lists(kCheck, mask, context);
  const Argument result{"blocks", &blocks};
  const Argument source{"the mask", &mask.lists};
  const bool on_cpu = blocks.device.type == DeviceType::kCpu;
  kCheck.view(result, on_cpu ? result : source);
  kCheck.dtype(result, DType::kInt8);
  kCheck.shape(result, {mask.shape.batch, mask.shape.heads, lists.blocks.rows, lists.columns});
  kCheck.memory({&source, 1}, {&result, 1});
  std::vector<mask::Kind> kinds(element_count(blocks.shape));
  if (kinds.empty()) return;
  if (!is_same_view(blocks,
                    Tensor::contiguous(blocks.data, DType::kInt8, blocks.shape, blocks.device))) {
    kCheck.fail("blocks has strides {}, expected contiguous memory", to_string(blocks.strides));
  }
  for (std::int64_t i = 0; i < std::ssize(kinds); ++i) {
    kinds[i] = mask::kind_of(lists.blocks, i / lists.columns, i % lists.columns);
  }
  if (on_cpu) {
    std::ranges::copy(kinds, static_cast<mask::Kind*>(blocks.data));
  } else {
    gpu::copy_to_device(blocks.device.index, blocks.data, kinds.data(), kinds.size(),
                        context.stream);
  }
}

double density(const BlockMask& mask, const Context& context) {
  return HostLists(Checks("density"), mask, context).density();
}

std::string to_string(const BlockMask& mask, const Context& context) {
  const HostLists lists(Checks("to_string"), mask, context);
  const MaskShape& shape = mask.shape;
  std::string text =
      fmt::format("BlockMask(B={}, H={}, Lq={}, Lkv={}, block={}x{}, density={:.1f}%, device={})",
                  shape.batch, shape.heads, shape.queries, shape.keys, shape.block.rows,
                  shape.block.columns, 100 * lists.density(), to_string(mask.lists.device));
  if (lists.layout.rows == 0 || lists.columns == 0) return text;
  const std::int64_t side =
      ceil_div(std::max<std::int64_t>(lists.blocks.rows, lists.columns), kPictureSide);
  for (std::int64_t top = 0; top < lists.blocks.rows; top += side) {
    text += '\n';
    for (std::int64_t left = 0; left < lists.columns; left += side)
      text += lists.cell(top, left, side);
    text.pop_back();
  }
  text += "\n# full  + partial  . empty";
  if (side > 1) text += fmt::format("; a cell is {0} x {0} blocks", side);
  if (shape.batch * shape.heads > 1) text += "; sequence 0, head 0";
  return text;
}

}  // namespace sparsetile
