#pragma once

#include <cstdint>
#include <optional>

#include "sparsetile/mla.h"

namespace sparsetile::mla {

inline constexpr std::int64_t kMaxHeads = 256;
inline constexpr std::int64_t kMaxPicks = 65536;
/// Positions are clamped to this magnitude, so that sums of them cannot overflow.
inline constexpr std::int64_t kMaxPosition = std::int64_t{1} << 62;

/// A checked call, in the batched form with every dimension present and every default filled in.
struct Problem {
  Tensor q;                          // [B, S, H, D]
  Tensor kv;                         // [B, N, G, D]
  Tensor indices;                    // [B, S, G, K]
  std::optional<Tensor> lengths;     // [B, S]
  std::optional<Tensor> sink;        // [H]
  std::optional<Tensor> q_offsets;   // [B]; replaces q_offset
  Tensor out;                        // [B, S, H, Dv]
  Tensor lse;                        // [B, S, H]
  std::optional<Tensor> max_logits;  // [B, S, H]

  float scale = 1;
  bool causal = false;
  std::int64_t q_offset = 0;
  std::int64_t kv_stride = 1;
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;

  std::int64_t batch() const { return q.shape[0]; }
  std::int64_t queries() const { return q.shape[1]; }
  std::int64_t heads() const { return q.shape[2]; }
  std::int64_t head_dim() const { return q.shape[3]; }
  std::int64_t keys() const { return kv.shape[1]; }
  std::int64_t groups() const { return kv.shape[2]; }
  std::int64_t group_heads() const { return heads() / groups(); }
  std::int64_t picks() const { return indices.shape[3]; }
  std::int64_t value_dim() const { return out.shape[3]; }
};

// The back ends. B, S and H are at least 1; N and K may be 0.
void run_on_cpu(const Problem& problem);
void run_on_gpu(const Problem& problem, const Context& context);
std::size_t gpu_workspace_bytes(const Problem& problem);

}  // namespace sparsetile::mla
