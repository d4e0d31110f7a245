#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>

#include "kv_cache/naive.h"
#include "support/array.h"

namespace sparsetile::test::kv {

/// What a trial is free to vary. Each choice that a GPU must compile a kernel for is fixed here.
struct Setting {
  DType dtype = DType::kBFloat16;
  std::int64_t head_dim = 128;
  std::int64_t value_dim = 128;
  bool e4m3 = false;
  bool inline_rope = false;
  /// Else every sequence has the same window, with neither sinks nor trees.
  bool masks = true;
  /// `attend` gets a window, a mask function and a score function of its own.
  bool functions = false;
  std::int64_t longest_step = 200;
  /// Pages of 1 and 3 tokens too, which take another loader.
  bool odd_pages = false;
};

/// The arrays of a call of `attend` for one layer.
struct LayerArrays {
  Array q, k, v, out, lse;
};

/// A cache beside a naive one. Each operation is done to both, and checks what it can.
class Trial {
 public:
  /// Runs `attend` for each layer, and leaves the results in the arrays.
  using Runner = std::function<void(const Step&, std::vector<LayerArrays>&)>;

  Trial(const Setting& setting, Device device, std::uint64_t seed);

  KVCache& cache() { return *cache_; }
  const AttentionOptions& options() const { return options_; }
  /// Every step then has this many rows, padding included.
  void use_runner(std::int64_t rows, Runner runner);
  std::vector<LayerArrays> make_arrays(std::int64_t rows);

  void add(std::int64_t seq, const SequenceOptions& options);
  void fork(std::int64_t parent, std::int64_t child, std::int64_t position);
  void step(const std::vector<std::int64_t>& seqs, const std::vector<std::int64_t>& lengths,
            const std::vector<std::vector<std::int64_t>>& parents = {});
  void random_operation();
  /// Lengths, contents and the count of pages.
  void check_state();
  /// Removes every sequence, after which every page is free.
  void finish();

 private:
  Tensor allocate(const KVCacheConfig& config);
  void random_step();
  void random_cut(std::int64_t seq, bool forks);
  void move_to_copy();
  void attend_directly(const Step& step, std::vector<LayerArrays>& arrays);
  void store(NaiveSequence& sequence, std::int64_t past, std::int64_t first_row,
             const std::vector<LayerArrays>& arrays) const;
  void check_attention(const std::vector<std::int64_t>& seqs,
                       const std::vector<std::int64_t>& pasts, std::int64_t layer,
                       const LayerArrays& arrays) const;
  Numbers stored(Numbers head, const std::vector<float>& scales, std::int64_t at) const;
  /// The head as attention takes it in a step that began at `past`.
  Numbers at_place(const Numbers& head, const NaiveSequence& sequence, std::int64_t past,
                   std::int64_t position) const;

  Setting setting_;
  Device device_;
  Random random_;
  KVCacheConfig config_;
  std::int64_t heads_ = 0;
  std::optional<NaiveRope> rope_;
  SequenceOptions common_options_;
  AttentionOptions options_;
  std::vector<Array> memories_;
  std::unique_ptr<KVCache> cache_;
  std::map<std::int64_t, NaiveSequence> naive_;
  std::int64_t next_seq_ = -3;
  std::int64_t fixed_rows_ = 0;
  Runner runner_;
};

}  // namespace sparsetile::test::kv
