#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "cpu/key_set.h"
#include "sparsetile/tensor.h"

namespace sparsetile::cpu {

/// The most heads of one step of attention.
inline constexpr int kTileHeads = 64;

/// A tile's logits, for a function that replaces them.
struct TileLogits {
  int first_head;
  int heads;
  int first_key;
  int keys;
  float* logits;  // [heads][kTileKeys]
};
using Rescore = std::function<void(const TileLogits&)>;

/// One step of online softmax: some heads meet a tile of keys. Operands are made of
/// 32-bit words, each a float32 or a pair of bfloat16, and are padded as `TileLayout` says.
struct Tile {
  const float* queries;  // [panel][words / span][panel_heads][span]
  int heads;
  std::int64_t words;
  const void* const* keys;    // rows of `words` words
  const void* const* values;  // rows of `columns` numbers
  /// For bfloat16: `values` after `Kernels::pair_values`, or null to have them paired on the way.
  const void* const* value_pairs;
  int count;
  std::int64_t columns;

  // From dot products to logits, in this order. All but the scale may be 0 or null.
  float scale;
  float softcap;
  const Rescore* rescore;
  const KeySet* visible;  // [heads]
  /// Where the tile stands for `rescore`. Bit `first_key` of `visible` is its first key.
  int first_head;
  int first_key;

  float* max;  // [heads][span]: the largest scaled score so far, repeated
  float* sum;  // [heads][span]: parts of the denominator, relative to `max`
  float* out;  // [heads][out_stride]: the numerators, relative to `max`
  std::int64_t out_stride;

  /// Rows to fetch during the arithmetic.
  std::span<const void* const> upcoming;
  std::int64_t upcoming_bytes;
};

struct TileLayout {
  /// Consecutive words of one head in a vector of queries. It divides `Tile::words`.
  int span;
  /// Heads whose queries are interleaved. The buffers of a tile hold whole panels.
  int panel_heads;
  /// Divides `Tile::columns`.
  int slab_columns;
};

/// The most keys of an `IndexTile`, and how many more its arrays have room for.
inline constexpr int kIndexTileKeys = 192;
inline constexpr int kIndexSlack = 12;
inline constexpr int kIndexWordMultiple = 4;

/// The indexer's scores of one query for some keys. Heads and words are padded with zeros.
struct IndexTile {
  const float* queries;  // [panel][words][Kernels::index_heads]
  const float* weights;  // [panel][Kernels::index_heads]
  int heads;             // not 0
  std::int64_t words;    // a multiple of kIndexWordMultiple, and not 0
  const float* keys;     // [count][words]
  const float* scales;   // [count]
  int count;
  float* scores;  // [count]

  /// Rows to fetch during the arithmetic.
  std::span<const void* const> upcoming;
  std::int64_t upcoming_bytes;
};

struct WeightedRow {
  const void* row;
  float weight;
};

/// The vectorised routines for one instruction set. Rows are contiguous and need no alignment.
struct Kernels {
  std::string_view name;
  TileLayout layout;

  /// Puts a head's `count` words into `Tile::queries`.
  void (*pack_query)(const float* words, std::int64_t count, int head, float* queries);
  void (*attend_float32)(const Tile& tile);
  /// Null unless the processor's bfloat16 dot product beats float32.
  void (*attend_bfloat16)(const Tile& tile);
  /// Makes `keys / 2` rows of words, `stride` apart, for `attend_bfloat16`.
  void (*pair_values)(const void* const* rows, int keys, std::int64_t columns, float* pairs,
                      std::int64_t stride);

  void (*widen)(DType dtype, const void* from, std::int64_t count, float* to);
  /// Stores `factor * from`, rounded to nearest even.
  void (*narrow)(const float* from, float factor, std::int64_t count, DType dtype, void* to);
  /// Stores `scale * from`, which is e4m3, as bfloat16. 32 divides `count`.
  void (*dequantise)(const std::uint8_t* from, float scale, int count, std::uint16_t* to);
  /// `sum += factor * row`
  void (*add_scaled)(const float* row, float factor, std::int64_t count, float* sum);
  /// Adds the terms to `start` in order by fused multiply-adds, and rounds once, from column
  /// `first` on. Gives the column at which it stopped: it leaves what whole vectors cannot do
  /// exactly.
  std::int64_t (*sum_rows)(std::span<const WeightedRow> terms, float start, DType dtype,
                           std::int64_t first, std::int64_t end, void* out);
  /// Turns pair `i` of a row by `place * frequencies[i]` radians, and multiplies it by `factor`.
  /// It is numbers `2i` and `2i + 1` if `interleaved`, else `i` and `i + frequencies.size()`.
  void (*rotate)(std::span<const float> frequencies, float place, float factor, bool interleaved,
                 float* row);

  void (*widen_e4m3)(const std::uint8_t* from, std::int64_t count, float* to);
  /// Null where `attend_bfloat16` is, and so is `index_bfloat16`.
  void (*e4m3_to_bfloat16)(const std::uint8_t* from, std::int64_t count, void* to);

  /// The heads in a panel of an `IndexTile`.
  int index_heads;
  void (*index_float32)(const IndexTile& tile);
  void (*index_bfloat16)(const IndexTile& tile);

  /// Copies the scores above `bar` and their positions in order, and gives their count.
  int (*keep_above)(std::span<const float> scores, std::uint32_t first_position, float bar,
                    float* kept, std::uint32_t* positions);
  int (*count_at_least)(std::span<const float> scores, float bar);

  /// Runs independent multiply-adds, and gives their count of floating-point operations.
  double (*multiply_add_burst)(int rounds);
};

/// Every set of kernels that this processor can run, fastest first. Never empty.
std::span<const Kernels> supported_kernels();

/// The kernels that calls run with: the fastest, unless `use_kernels` has chosen others.
const Kernels& current_kernels();

/// Lets tests run each of `supported_kernels()`.
void use_kernels(const Kernels& kernels);

}  // namespace sparsetile::cpu
