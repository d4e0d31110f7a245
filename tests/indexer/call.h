#pragma once

// Random calls of the indexer, with NaN in all memory that they do not refer to.

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sparsetile/indexer.h"
#include "support/array.h"

namespace sparsetile::test {

enum class KeyForm : std::uint8_t { kFlat, kPaged, kRagged };

enum class WindowKind : std::uint8_t {
  kNone,
  /// Only `ends`, which grow by one along a sequence.
  kCausal,
  kRandom,
  /// Windows, table entries and `q_starts` may hold anything.
  kWild,
};

struct IndexCase {
  DType dtype = DType::kFloat8E4M3;
  KeyForm form = KeyForm::kFlat;
  /// 1 for flat keys.
  std::int64_t sequences = 1;
  /// Of each sequence; in a ragged call, on average.
  std::int64_t queries = 1;
  std::int64_t heads = 64;
  std::int64_t head_dim = 128;
  /// With pages, a multiple of their size.
  std::int64_t columns = 256;
  std::int64_t page_size = 64;
  std::int64_t top_k = 32;
  WindowKind windows = WindowKind::kNone;
  /// Gives every array a random layout and, where it may have several, type.
  bool any_layout = false;
  std::uint64_t seed = 0;

  std::int64_t rows() const { return sequences * queries; }
};

std::string to_string(const IndexCase& spec);

struct IndexArguments {
  Tensor q;
  IndexKeys k;
  Tensor weights;
  IndexerOptions options;
};

class IndexCall {
 public:
  explicit IndexCall(const IndexCase& spec);

  /// On the GPU, the views last until the next ones are made.
  IndexArguments arguments(Device device);
  Array new_scores();
  Array new_picks();

  /// Compares with float64.
  testing::AssertionResult are_right(const Array& scores) const;

  IndexCase spec;
  Array q, k, weights, k_scale, starts, ends, block_table, q_starts;

 private:
  struct Key {
    std::vector<float> numbers;
    float scale = 1;
  };

  Array input(DType dtype, const Dims& shape);
  Dims per_query(std::vector<std::int64_t> rest) const;
  DType any_floating_type();
  DType any_integer_type();
  void make_sequences();
  void make_windows();
  void make_flat_keys();
  void make_pages();
  void store_in_page(std::int64_t page, std::int64_t token, const Key& key);
  Key random_key();
  bool sees(std::int64_t row, std::int64_t column) const;
  /// By sequence and column: whether any query sees it.
  std::vector<bool> seen_keys() const;

  Random random_;
  /// -1 for a padding row.
  std::vector<std::int64_t> sequence_of_;
  /// By sequence and column; nothing for one that is absent or unseen.
  std::vector<std::optional<Key>> keys_;
};

/// Poison reads as -1, which a result may hold.
inline constexpr std::int64_t kUnwrittenPick = -7;
Array unwritten_picks(const Dims& shape, Layout layout = Layout::kContiguous);

// These run an operation, with a workspace of just the size that it asks for, and fetch its result.
void run_index_scores(const IndexArguments& arguments, Array& scores);
void run_select_tokens(const IndexArguments& arguments, Array& picks);
void run_top_k(const Tensor& scores, const TopKOptions& options, Array& picks);

/// Whether `picks` holds what sorting the rows of `scores` gives. `starts` and `ends` may be empty.
testing::AssertionResult are_top_k(const Array& picks, const Array& scores,
                                   const Array& starts = {}, const Array& ends = {});

}  // namespace sparsetile::test
