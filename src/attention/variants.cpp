#include <fmt/format.h>

#include <array>
#include <tuple>
#include <utility>

#include "attention/plan.h"
#include "gpu/kernel_list.h"
#include "gpu/memo.h"
#include "mask/cuda.h"

namespace sparsetile::attn {

gpu::KernelSpec attend_kernel(const Variant& variant, const std::string& functions) {
  constexpr std::array kScalings{"kPositive", "kAnySign", "kSoftcap"};
  const bool hopper = variant.architecture == gpu::kHopper;
  const auto loader = [&](bool aligned) {
    return hopper && aligned ? "TensorLoader" : "CopyLoader";
  };
  const Tiles tiles = plan_tiles(variant);
  const std::string block = fmt::format(
      "attn::Block<device::Half::{}, attn::Tiles{{{}, {}, {}, {}, {}, {}, {}, {}, {}}}, "
      "attn::Scaling::{}, {}, attn::KeyForm{{{}, {}}}>",
      variant.dtype == DType::kBFloat16 ? "kBFloat16" : "kFloat16", tiles.depth, tiles.width,
      tiles.keys, tiles.query_stages, tiles.key_stages, tiles.value_stages, tiles.rows,
      tiles.stages_in_queries, tiles.holds_frequencies,
      kScalings.at(static_cast<std::size_t>(variant.scaling)),
      functions.empty() ? "attn::NoFunctions" : "mask::Generated", variant.e4m3, variant.rotated);
  return {
      .name = "attention",
      .header = hopper ? "attention/kernels/attend.cuh" : "attention/kernels/attend_portable.cuh",
      .function =
          fmt::format("attn::{}<{}, attn::{}, attn::{}>", hopper ? "attend" : "attend_portable",
                      block, loader(variant.aligned_queries), loader(variant.aligned_keys)),
      .params = "attn::AttentionParams",
      .threads = tiles.threads(),
      .source = functions};
}

const gpu::KernelSpec& schedule_kernel() {
  static const gpu::KernelSpec spec{"attention_schedule", "attention/kernels/schedule.cuh",
                                    "attn::schedule", "attn::ScheduleParams", kScheduleThreads};
  return spec;
}

const gpu::KernelSpec& join_kernel() {
  static const gpu::KernelSpec spec{"attention_join",    "attention/kernels/join.cuh",
                                    "attn::join_splits", "attn::JoinParams",
                                    kJoinThreads,        2};
  return spec;
}

const gpu::KernelSpec& kept_attend_kernel(const Variant& variant, const MaskFunction* mask,
                                          const ScoreFunction* score) {
  static gpu::Memo<std::tuple<Variant, std::string, std::string>, gpu::KernelSpec> specs;
  return specs.get(std::tuple{variant, mask::cuda_body(mask), mask::cuda_body(score)}, [&] {
    const bool has_functions = mask != nullptr || score != nullptr;
    return attend_kernel(variant, has_functions ? mask::cuda_source(mask, score) : "");
  });
}

std::vector<gpu::KernelSpec> tuned_kernels(int architecture) {
  std::vector<gpu::KernelSpec> specs{schedule_kernel(), join_kernel()};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const auto& [head_dim, value_dim] :
         {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
      specs.push_back(attend_kernel({.dtype = dtype,
                                     .head_dim = head_dim,
                                     .value_dim = value_dim,
                                     .architecture = architecture}));
    }
  }
  specs.push_back(attend_kernel({.head_dim = 128,
                                 .value_dim = 128,
                                 .scaling = Scaling::kSoftcap,
                                 .architecture = architecture}));
  specs.push_back(attend_kernel(
      {.head_dim = 128, .value_dim = 128, .e4m3 = true, .architecture = architecture}));
  return specs;
}

}  // namespace sparsetile::attn
