#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "pages/layout.h"
#include "sparsetile/mla.h"

namespace sparsetile::mla {

inline constexpr std::int64_t kMaxHeads = 256;
inline constexpr std::int64_t kMaxPicks = 65536;
/// Positions are clamped to this magnitude, so that sums of them cannot overflow.
inline constexpr std::int64_t kMaxPosition = std::int64_t{1} << 62;

/// One set of keys, and how each query picks from it.
///
/// An index names a row of a tensor, a slot of pages, or with a block table a position in the
/// query's sequence; a position whose table entry is out of range is absent. dense_mla has no
/// indices: a query at position s of n sees the first clamp(kv_lengths[b], 0, rows()) positions,
/// less max(n - 1 - s, 0) if causal.
struct Source {
  std::variant<Tensor, pages::Layout> kv;  // [B, N, G, D], or pages
  std::optional<Tensor> indices{};         // [B, S, G, K]
  std::optional<Tensor> lengths{};         // [B, S]
  std::optional<Tensor> block_table{};     // [sequences, P]
  std::optional<Tensor> kv_lengths{};      // [sequences]
  /// 1 unless causal.
  std::int64_t kv_stride = 1;
  /// False for slots.
  bool causal = false;

  /// Exactly one of the two is not null.
  const Tensor* tensor() const { return std::get_if<Tensor>(&kv); }
  const pages::Layout* pages() const { return std::get_if<pages::Layout>(&kv); }

  PageFormat format() const { return pages() != nullptr ? pages()->format : PageFormat::kPlain; }
  std::int64_t groups() const { return tensor() != nullptr ? tensor()->shape[2] : 1; }
  std::int64_t width() const { return tensor() != nullptr ? tensor()->shape[3] : pages()->width; }
  /// The rows, slots or positions that an index may name.
  std::int64_t rows() const {
    if (tensor() != nullptr) return tensor()->shape[1];
    return block_table ? block_table->shape[1] * pages()->page_size : pages()->slots();
  }
  /// The most keys that one query takes.
  std::int64_t picks() const { return indices ? indices->shape[3] : rows(); }
};

/// A checked call of sparse_mla or dense_mla, in the batched form with every dimension present and
/// every default filled in.
struct Problem {
  std::string_view operation;
  Tensor q;  // [B, S, H, D]
  Source source;
  std::optional<Source> extra;
  /// [sequences + 1], read as core/ragged.h says; then B is 1. Without it, a sequence is a batch
  /// entry.
  std::optional<Tensor> q_starts;
  std::optional<Tensor> sink;        // [H]
  std::optional<Tensor> q_offsets;   // [sequences]; replaces q_offset
  Tensor out;                        // [B, S, H, Dv]
  Tensor lse;                        // [B, S, H]
  std::optional<Tensor> max_logits;  // [B, S, H]

  float scale = 1;
  std::int64_t q_offset = 0;
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;

  std::int64_t batch() const { return q.shape[0]; }
  std::int64_t queries() const { return q.shape[1]; }
  std::int64_t heads() const { return q.shape[2]; }
  std::int64_t head_dim() const { return q.shape[3]; }
  std::int64_t sequences() const { return q_starts ? q_starts->shape[0] - 1 : batch(); }
  std::int64_t groups() const { return source.groups(); }
  std::int64_t group_heads() const { return heads() / groups(); }
  std::int64_t value_dim() const { return out.shape[3]; }
  // Of the first source.
  std::int64_t keys() const { return source.rows(); }
};

// Both back ends take a problem whose B, S and H are at least 1; N, K, P, the pages and the
// sequences may be 0.
void run_on_cpu(const Problem& problem);

}  // namespace sparsetile::mla
