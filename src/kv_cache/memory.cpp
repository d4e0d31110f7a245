#include "kv_cache/memory.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/problem.h"
#include "core/arithmetic.h"
#include "core/checks.h"
#include "core/tensor.h"
#include "mask/build.h"

namespace sparsetile::kv {
namespace {

constexpr Checks kConfigCheck("KVCache");
constexpr std::int64_t kAlignment = 256;
constexpr std::int64_t kMaxLayers = 1 << 12;
constexpr std::int64_t kMaxStepSeqs = 1 << 16;
constexpr std::int64_t kMaxStepTokens = 1 << 24;
constexpr std::int64_t kMaxPageSize = 1 << 20;
constexpr std::int64_t kMaxSlots = std::numeric_limits<i32>::max();
constexpr double kMaxPoolBytes = 0x1p50;
/// The entries of the page table, unless `max_seq_tokens` asks for more, and at the most.
constexpr std::int64_t kUsualTableEntries = 1 << 24;
constexpr std::int64_t kMaxTableEntries = 1 << 30;

void check_extent(std::string_view name, std::int64_t value, std::int64_t limit) {
  if (value < 1) kConfigCheck.fail("{} is {}, expected at least 1", name, value);
  if (value > limit) {
    kConfigCheck.fail<Unsupported>("{} is {}, expected at most {}", name, value, limit);
  }
}

void check_scales(std::string_view name, const std::vector<float>& scales,
                  const KVCacheConfig& config) {
  const std::int64_t count = std::ssize(scales);
  if (count != 1 && count != config.kv_heads && count != config.layers * config.kv_heads) {
    kConfigCheck.fail("{} has {} numbers, expected 1, {} for the key heads, or {} x {} for layers",
                      name, count, config.kv_heads, config.layers, config.kv_heads);
  }
  for (const float scale : scales) {
    if (!(std::isnormal(scale) && scale > 0)) {
      kConfigCheck.fail("{} holds {}, expected finite numbers above 0", name, scale);
    }
  }
}

void check_config(const KVCacheConfig& config) {
  const KVCacheLimits& limits = config.limits;
  const std::int64_t value_dim = config.value_dim.value_or(config.head_dim);
  check_extent("layers", config.layers, kMaxLayers);
  check_extent("kv_heads", config.kv_heads, mask::kMaxHeads);
  check_extent("head_dim", config.head_dim, attn::kMaxHeadDim);
  check_extent("value_dim", value_dim, attn::kMaxHeadDim);
  check_extent("page_size", config.page_size, kMaxPageSize);
  check_extent("num_pages", limits.num_pages, kMaxSlots / config.page_size);
  check_extent("max_seqs", limits.max_seqs, kMaxStepSeqs);
  check_extent("max_step_tokens", limits.max_step_tokens, kMaxStepTokens);
  const std::int64_t widest =
      std::min(mask::kMaxLength / config.page_size, kMaxTableEntries / limits.max_seqs);
  check_extent("max_seq_tokens", limits.max_seq_tokens.value_or(1), widest * config.page_size);
  if (!is_floating(config.dtype)) {
    kConfigCheck.fail("the type is {}, expected bfloat16, float16 or float32; fp8_scales stores {}",
                      to_string(config.dtype), to_string(DType::kFloat8E4M3));
  }
  const double bytes = static_cast<double>(config.layers * limits.num_pages * config.page_size) *
                       static_cast<double>(config.kv_heads * (config.head_dim + value_dim)) *
                       size_of(config.dtype);
  if (bytes > kMaxPoolBytes) {
    kConfigCheck.fail<Unsupported>("the pages take {:.3g} bytes, expected at most {:.3g}", bytes,
                                   kMaxPoolBytes);
  }
  if (config.rope && config.rope->head_dim() != config.head_dim) {
    kConfigCheck.fail("rope has head_dim {}, expected the cache's, {}", config.rope->head_dim(),
                      config.head_dim);
  }
  if (config.inline_rope && !config.rope) {
    kConfigCheck.fail("inline_rope is set, expected a rope with it");
  }
  if (config.fp8_scales) {
    check_scales("k_scale", config.fp8_scales->k, config);
    check_scales("v_scale", config.fp8_scales->v, config);
  }
}

std::int64_t table_width(const KVCacheConfig& config) {
  const KVCacheLimits& limits = config.limits;
  const std::int64_t wanted = limits.max_seq_tokens
                                  ? ceil_div(*limits.max_seq_tokens, config.page_size)
                                  : kUsualTableEntries / limits.max_seqs;
  return std::min({wanted, limits.num_pages, mask::kMaxLength / config.page_size});
}

}  // namespace

template <class T>
T* Memory::take(std::int64_t count) {
  const std::int64_t begin = bytes_;
  bytes_ = round_up(begin + count * std::int64_t{sizeof(T)}, kAlignment);
  // The base is null while memory is only measured.
  return reinterpret_cast<T*>(base_ + begin);
}

Memory::Memory(const KVCacheConfig& config, void* base, Device device)
    : base_(reinterpret_cast<std::uintptr_t>(base)),
      device_(device),
      layers_(config.layers),
      heads_(config.kv_heads),
      num_pages_(config.limits.num_pages),
      columns_{config.head_dim, config.value_dim.value_or(config.head_dim)},
      stored_(config.fp8_scales ? DType::kFloat8E4M3 : config.dtype) {
  check_config(config);
  place_tables(config);
  if (config.fp8_scales) scales_ = take<float>(kPools * layers_ * heads_);
  for (int pool = 0; pool < kPools; ++pool) {
    const std::int64_t slot_bytes = heads_ * columns_[pool] * size_of(stored_);
    const std::int64_t layer_bytes =
        round_up(num_pages_ * config.page_size * slot_bytes, kAlignment);
    pools_[pool] = {take<u8>(layers_ * layer_bytes), layer_bytes, slot_bytes};
  }
}

void Memory::place_tables(const KVCacheConfig& config) {
  const std::int64_t seqs = config.limits.max_seqs;
  const std::int64_t tokens = config.limits.max_step_tokens;
  const std::int64_t width = table_width(config);
  const bool varies = config.rope && config.rope->spectrum().stretch != rope::Stretch::kNone;
  const std::int64_t frequency_rows = varies ? seqs : 1;
  const std::int64_t pairs = config.rope ? config.rope->spectrum().pairing.pairs : 0;
  const mask::Layout lists = mask::Layout::packed(
      {seqs, 1, tokens, width * config.page_size, {1 << kBlockShift, 1 << kBlockShift}});
  tables_ = {.pages = take<i32>(seqs * width),
             .q_starts = take<i32>(seqs + 1),
             .sequences = take<i32>(kSequenceFields * seqs),
             .tokens = take<i32>(kTokenFields * tokens),
             .frequencies = take<u64>(frequency_rows * pairs),
             .radians = config.inline_rope ? take<float>(frequency_rows * pairs) : nullptr,
             .lists = lists.in(take<u8>(lists.bytes())),
             .max_seqs = static_cast<i32>(seqs),
             .max_tokens = static_cast<i32>(tokens),
             .width = static_cast<i32>(width),
             .page_size = static_cast<i32>(config.page_size),
             .frequency_rows = static_cast<i32>(frequency_rows)};
}

Tensor Memory::pages(int pool, std::int64_t layer) const {
  return Tensor::contiguous(pools_[pool].data + layer * pools_[pool].layer_bytes, stored_,
                            {num_pages_, tables_.page_size, heads_, columns_[pool]}, device_);
}

Tensor Memory::slots(int pool, std::int64_t layer) const {
  return Tensor::contiguous(pools_[pool].data + layer * pools_[pool].layer_bytes, stored_,
                            {num_pages_ * tables_.page_size, heads_, columns_[pool]}, device_);
}

float* Memory::scales(int pool, std::int64_t layer) const {
  return scales_ == nullptr ? nullptr : scales_ + (pool * layers_ + layer) * heads_;
}

}  // namespace sparsetile::kv
