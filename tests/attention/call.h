#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "attention/case.h"
#include "attention/extras.h"
#include "sparsetile/attention.h"
#include "support/plain_array.h"

namespace sparsetile::test::attn {

inline constexpr float kSoftcap = 2.5F;

struct Arguments {
  Tensor q, k, v;
  AttentionResult result;
  AttentionOptions options;
  sparsetile::attn::Extras extras{};
};

/// A sequence as the contract reads the arrays. Its rows count over the whole batch, and pages have
/// no `kv_begin`.
struct Extent {
  std::int64_t q_begin, queries, kv_begin, keys, q_offset;
};

/// The arrays of a case. Rows that no sequence owns hold NaN, as does all memory between rows.
struct Call {
  explicit Call(const Case& spec);

  /// Poisons the results. The views last until the next call.
  Arguments arguments(Device device);
  /// Runs with a poisoned and guarded workspace, and fetches the results.
  void run(const Arguments& arguments);
  void run(Device device) { run(arguments(device)); }

  std::vector<Extent> extents() const;
  /// The row of `k` and `v` that holds key `j` of sequence `b`, or -1 if its page does not exist.
  std::int64_t key_row(std::int64_t b, const Extent& extent, std::int64_t j,
                       std::int64_t head) const;

  Case spec;
  std::int64_t rows = 0;      // Lq or T
  std::int64_t key_rows = 0;  // Lkv, N or P * page_size
  Array q, k, v, out, lse;
  Array q_starts, kv_starts, kv_lengths, q_offsets, sink;
  bool has_kv_lengths = false;
  std::int64_t q_offset = 0;

  Array block_table;
  /// Of no elements when left out.
  Array k_scale{DType::kFloat32, {0}, Layout::kContiguous};
  Array v_scale{DType::kFloat32, {0}, Layout::kContiguous};
  Array frequencies, places, positions;
  bool has_positions = false;
  float rotation_factor = 1;
  bool interleaved = false;

  Array documents, gaps, biases;
  std::int64_t prefix = 0;
  std::int64_t hidden = 0;
  MaskShape mask_shape;
  Dims blocks_shape;
  /// BlockKinds, for Masking::kBlocks.
  std::vector<std::int8_t> blocks;

  /// Makes `matches_reference` compare every row, however long that takes.
  bool check_every_row = false;

 private:
  void add_pages(Device device, Arguments& arguments);
  void add_mask(Device device, AttentionOptions& options);

  PlainArray given_blocks_;
  PlainArray lists_;
};

testing::AssertionResult matches_reference(const Call& call);
testing::AssertionResult is_right(const Case& spec, Device device);

}  // namespace sparsetile::test::attn
