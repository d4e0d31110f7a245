#include <algorithm>
#include <limits>

#include "core/arithmetic.h"
#include "core/errors.h"
#include "gpu/kernel_list.h"
#include "rope/move.h"

namespace sparsetile::rope {
namespace {

/// Blocks of `apply` for each multiprocessor. Fewer if each must read all the positions.
constexpr std::int64_t kApplyBlocks = 8;
constexpr std::int64_t kScanningBlocks = 4;

const gpu::KernelSpec& move_kernel() {
  static const gpu::KernelSpec spec{"move_tokens", "rope/kernels/move.cuh", "rope::move_tokens",
                                    "rope::MoveParams", kThreads};
  return spec;
}

const gpu::KernelSpec& apply_kernel() {
  static const gpu::KernelSpec spec{"apply_rope", "rope/kernels/move.cuh", "rope::apply",
                                    "rope::ApplyParams", kThreads};
  return spec;
}

bool has_wide_chunks(const device::View<3>& view, bool may_be_e4m3) {
  const bool narrow_type = view.type == device::Scalar::kFloat32 ||
                           (view.type == device::Scalar::kFloat8E4M3 && !may_be_e4m3);
  return !narrow_type && view.strides[2] == 1 &&
         (view.strides[0] | view.strides[1]) % kWideChunk == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % sizeof(device::Words4) == 0;
}

Items deal(const Move& move) {
  Items items{};
  items.wide =
      move.pairing.pairs % kWideChunk == 0 && std::ranges::all_of(move.parts, [](const Part& part) {
        return part.heads == 0 ||
               (part.columns % kWideChunk == 0 && has_wide_chunks(part.source, false) &&
                has_wide_chunks(part.target, true));
      });
  i32 end = 0;
  for (int i = 0; i < kParts; ++i) {
    const i32 of_head = ceil_div(move.parts[i].columns, items.wide ? 2 * kWideChunk : 2);
    items.of_head[i] = device::Divisor::of(std::max(of_head, 1));
    items.ends[i] = end += move.parts[i].heads * of_head;
  }
  items.blocks = ceil_div(end, kThreads);
  return items;
}

std::int64_t count_units(const Move& move, const Items& items) {
  constexpr std::int64_t kMaxUnits = std::numeric_limits<i32>::max();
  const std::int64_t units = std::int64_t{move.tokens} * items.blocks;
  if (units > kMaxUnits) {
    fail<Unsupported>("Rope", "{} tokens need {} blocks of threads, expected at most {}",
                      move.tokens, units, kMaxUnits);
  }
  return units;
}

}  // namespace

void move_on_gpu(const Move& move, const FrequencyTable& frequencies, int device, void* stream) {
  const MoveParams params{move, deal(move), frequencies};
  gpu::launch(gpu::load_kernel(move_kernel(), device),
              {count_units(move, params.items), sizeof(Shared::phases)}, &params, stream);
}

void apply_on_gpu(const Move& move, const Spectrum& spectrum, i64 length, int device,
                  void* stream) {
  const ApplyParams params{move, deal(move), spectrum, length};
  const std::int64_t blocks =
      gpu::device_facts(device).multiprocessors * (length < 0 ? kScanningBlocks : kApplyBlocks);
  gpu::launch(gpu::load_kernel(apply_kernel(), device),
              {std::min(count_units(move, params.items), blocks), sizeof(Shared)}, &params, stream);
}

std::vector<gpu::KernelSpec> tuned_kernels() { return {move_kernel(), apply_kernel()}; }

}  // namespace sparsetile::rope
