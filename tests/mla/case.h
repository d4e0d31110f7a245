#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "mla/plan.h"
#include "sparsetile/mla.h"
#include "support/array.h"

namespace sparsetile::test {

/// What the index lists hold.
enum class Picks : std::uint8_t {
  /// Distinct rows, then -1 if there are too few.
  kDistinct,
  /// -1 and other values out of range anywhere, some of which are rows once cut to 32 bits.
  kAbsent,
  kRepeats,
  /// About half of the lists are -1 throughout.
  kSomeEmpty,
  /// Short runs of rows between runs of -1 that cover whole tiles.
  kGaps,
  /// Most of a pool that all queries share, each in its own order.
  kOverlapping,
  /// Runs of queries that overlap, that are disjoint, and that overlap but repeat a row.
  kMixed,
  /// Rows in order, so that the scores along a list follow those along the cache.
  kAscending,
};

/// How the scores vary along the cache. All but the first are exact in every type, so the plain
/// formula makes almost no error on them, and the accuracy rule stays tight.
enum class Scores : std::uint8_t { kNormal, kRising, kJumping };

enum class Offset : std::uint8_t { kDefault, kNumber, kTensor, kExtremeNumber, kExtremeTensor };

/// All that decides a call. The seed gives the values in its tensors.
struct Case {
  std::uint64_t seed = 0;
  DType dtype = DType::kBFloat16;
  std::int64_t batch = 1;
  std::int64_t queries = 2;
  std::int64_t groups = 1;
  std::int64_t group_heads = 16;
  std::int64_t head_dim = 576;
  std::int64_t value_dim = 512;
  std::int64_t keys = 200;
  std::int64_t picks = 70;

  // The dimensions that the call leaves out, where they have extent 1.
  bool omit_batch = false;
  bool omit_kv_groups = false;
  bool omit_index_groups = false;

  Picks pattern = Picks::kDistinct;
  Scores scores = Scores::kNormal;
  /// No list names row 0, so it holds NaN, and all unused integer memory points at it.
  bool spare_first_row = true;

  DType index_dtype = DType::kInt32;
  std::optional<DType> lengths_dtype{};
  std::optional<DType> sink_dtype{};
  std::optional<float> scale{};
  bool causal = false;
  Offset offset = Offset::kDefault;
  std::int64_t kv_stride = 1;
  bool max_logits = false;
  bool batch_invariant = false;
  LseConvention lse_convention = LseConvention::kStandard;

  Layout q_layout = Layout::kContiguous;
  Layout kv_layout = Layout::kContiguous;
  Layout indices_layout = Layout::kContiguous;
  Layout options_layout = Layout::kContiguous;
  Layout out_layout = Layout::kContiguous;
  Layout lse_layout = Layout::kContiguous;

  std::int64_t heads() const { return groups * group_heads; }
};

std::string to_string(const Case& spec);

/// The plainest case that runs a variant's kernels.
Case plain_case(const mla::Variant& variant);

/// A small case that runs a variant's kernels, and is random in all else.
Case random_case(const mla::Variant& variant, std::uint64_t seed);

/// The queries that may share one gather on the GPU.
std::int64_t tile_queries(const Case& spec);

}  // namespace sparsetile::test
