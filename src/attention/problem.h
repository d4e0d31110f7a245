#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attention/extras.h"
#include "mask/kernels/blocks.h"
#include "mask/kernels/captures.h"
#include "mask/sequences.h"
#include "sparsetile/attention.h"

// The function `attention` has the family's own name.
namespace sparsetile::attn {

inline constexpr std::int64_t kMaxHeadDim = 576;

/// A checked call with every default filled in. Flat tensors have a leading dimension of 1.
struct Problem {
  Tensor q;                    // [B, Lq, Hq, D]
  Tensor k;                    // [B, Lkv, Hkv, D], or [pages, page_size, Hkv, D]
  Tensor v;                    // likewise, with Dv
  std::optional<Tensor> sink;  // [Hq]
  Tensor out;                  // [B, Lq, Hq, Dv]
  Tensor lse;                  // [B, Lq, Hq]

  /// [sequences, P] integers of either type and any strides, in the paged form. Then `batch.keys`
  /// is `P * page_size` (0 without pages), `batch.kv_lengths` is set and `batch.kv_starts` is not.
  /// An entry outside `[0, pages)` masks its keys. Those past a length may hold anything.
  std::optional<Tensor> block_table;
  /// [Hkv] of any floating type, perhaps with stride 0. Only with e4m3 pages; left out, they are 1.
  std::optional<Tensor> k_scale;
  std::optional<Tensor> v_scale;
  /// Only in the paged form.
  std::optional<KeyRotation> rotation;

  /// The sequences, their lengths and their offsets. `mask::sequences` reads it on the CPU.
  mask::Batch batch;

  float scale = 1;
  /// 0 for none.
  float softcap = 0;
  /// Also set by a window.
  bool causal = false;
  /// 0 for none, and at most 2^30.
  std::int64_t window = 0;
  bool batch_invariant = false;

  /// The lists of a BlockMask, or those built for a mask function before a back end runs. Only
  /// in a ragged or paged call can a sequence reach past them.
  mask::Blocks blocks{};
  /// Decides the pairs of partial blocks; without it, they count as full. Both may be null.
  const MaskFunction* mask = nullptr;
  const ScoreFunction* score = nullptr;

  bool has_blocks() const { return blocks.row_shift != 0; }
  /// Whether `q` is flat.
  bool ragged() const { return batch.ragged(); }
  bool paged() const { return block_table.has_value(); }
  std::int64_t pages() const { return k.shape[0]; }
  std::int64_t page_size() const { return k.shape[1]; }
  std::int64_t queries() const { return q.shape[1]; }
  std::int64_t heads() const { return q.shape[2]; }
  std::int64_t head_dim() const { return q.shape[3]; }
  /// The most that a sequence can have.
  std::int64_t keys() const { return paged() ? batch.keys : k.shape[1]; }
  std::int64_t kv_heads() const { return k.shape[2]; }
  std::int64_t group_heads() const { return heads() / kv_heads(); }
  std::int64_t value_dim() const { return v.shape[3]; }
};

// Both back ends take a problem whose `lse` has an element. There may be no keys, and a ragged
// batch of no sequences; the problem then has neither lists nor functions.
void run_on_cpu(const Problem& problem);

}  // namespace sparsetile::attn
