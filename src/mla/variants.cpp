#include <fmt/format.h>

#include <tuple>

#include "gpu/kernel_list.h"
#include "gpu/memo.h"
#include "mla/kernels/storage.h"
#include "mla/plan.h"

namespace sparsetile::mla {
namespace {

std::string_view format_name(PageFormat format) {
  if (format == PageFormat::kPlain) return "kPlain";
  return format == PageFormat::kFp8V32 ? "kFp8V32" : "kFp8V4";
}

gpu::KernelSpec join_spec(int shape, int architecture) {
  // Blackwell's code needs a few more registers.
  const int resident_blocks =
      kJoinShapes[shape].resident_blocks - (architecture > gpu::kHopper ? 1 : 0);
  return {"mla_join",        "mla/kernels/join.cuh", fmt::format("mla::join_parts<{}>", shape),
          "mla::JoinParams", kJoinThreads,           resident_blocks};
}

gpu::KernelSpec attention_spec(const Variant& variant, int rows, const gpu::DeviceFacts& facts) {
  const std::string shape = fmt::format(
      "mla::Shape<device::Half::{}, {}, {}, {}, mla::KeyFormat::{}, mla::KeyFormat::{}>",
      variant.dtype == DType::kBFloat16 ? "kBFloat16" : "kFloat16", variant.head_dim,
      variant.value_dim, variant.aligned_keys, format_name(variant.format),
      format_name(variant.extra_format));
  const auto spec = [](std::string_view kind, std::string_view arguments, int threads) {
    return gpu::KernelSpec{fmt::format("mla_{}", kind), fmt::format("mla/kernels/{}.cuh", kind),
                           fmt::format("mla::attend_{}<{}>", kind, arguments),
                           "mla::AttentionParams", threads};
  };
  if (is_portable(variant, rows, facts)) {
    const PortableStorage storage = portable_storage(rows, variant.head_dim, facts.shared_bytes);
    return spec("portable", fmt::format("{}, {}, {}", shape, storage.rows, storage.stages),
                portable_threads(storage.rows, variant.widens()));
  }
  if (rows == kWideRows) return spec("wide", shape, kAttentionThreads);
  return spec("narrow", fmt::format("{}, {}", shape, rows), kAttentionThreads);
}

KernelSet make_kernel_set(const Variant& variant, const gpu::DeviceFacts& facts) {
  // Other cards hold fewer threads, or would spill at 32 registers.
  const int union_blocks = facts.is_hopper() ? 8 : 6;
  return {.narrow = attention_spec(variant, narrow_heads(variant.group_heads), facts),
          .wide = attention_spec(variant, wide_rows(facts), facts),
          .unions = {"mla_unions", "mla/kernels/unions.cuh", "mla::build_unions",
                     "mla::UnionParams", kUnionThreads, union_blocks},
          .work_lists = {"mla_work_lists", "mla/kernels/work_lists.cuh", "mla::list_work",
                         "mla::WorkListParams", kScheduleThreads},
          .spans = {"mla_spans", "mla/kernels/spans.cuh", "mla::measure_spans", "mla::SpanParams",
                    kScheduleThreads},
          .joins = {join_spec(0, facts.architecture), join_spec(1, facts.architecture),
                    join_spec(2, facts.architecture)}};
}

}  // namespace

const KernelSet& kernel_set(const Variant& variant, const gpu::DeviceFacts& facts) {
  static gpu::Memo<std::tuple<Variant, int, int>, KernelSet> sets;
  return sets.get(std::tuple{variant, facts.architecture, facts.shared_bytes},
                  [&] { return make_kernel_set(variant, facts); });
}

std::vector<gpu::KernelSpec> kernels_for(const Variant& variant, int architecture) {
  const gpu::DeviceFacts facts{architecture, 1, gpu::shared_bytes_of(architecture)};
  const KernelSet& set = kernel_set(variant, facts);
  std::vector<gpu::KernelSpec> specs(set.joins.begin(), set.joins.end());
  specs.insert(specs.end(), {set.wide, set.spans});
  if (narrow_heads(variant.group_heads) != 0) {
    specs.insert(specs.end(), {set.narrow, set.unions, set.work_lists});
  } else {
    specs.push_back(attention_spec(variant, kMmaRows, facts));
  }
  return specs;
}

std::vector<gpu::KernelSpec> tuned_kernels(int architecture) {
  const Variant shapes[] = {{.head_dim = 576},
                            {.head_dim = 512},
                            {.dtype = DType::kFloat16, .head_dim = 576},
                            {.dtype = DType::kFloat16, .head_dim = 512},
                            {.head_dim = 576, .format = PageFormat::kFp8V32},
                            {.head_dim = 512, .format = PageFormat::kFp8V4}};
  std::vector<gpu::KernelSpec> specs;
  for (Variant variant : shapes) {
    for (const int heads : {8, 16, 24, 32}) {
      variant.group_heads = heads;
      const auto more = kernels_for(variant, architecture);
      specs.insert(specs.end(), more.begin(), more.end());
    }
  }
  return specs;
}

}  // namespace sparsetile::mla
