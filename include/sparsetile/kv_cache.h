#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "sparsetile/attention.h"
#include "sparsetile/export.h"
#include "sparsetile/rope.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

namespace kv {
struct State;
}

/// A stored value is `e4m3 * scale`. Each list has one number, one a key head, or one a layer and
/// key head.
struct Fp8Scales {
  std::vector<float> k;
  std::vector<float> v;
};

/// What sizes a cache's memory, besides the shape of a token.
struct KVCacheLimits {
  std::int64_t num_pages = 0;
  /// The most sequences and new tokens in one step.
  std::int64_t max_seqs = 256;
  std::int64_t max_step_tokens = 65536;
  /// The most tokens that one sequence holds. The default is the whole pool, or
  /// `2 ** 24 / max_seqs` pages if that is less.
  std::optional<std::int64_t> max_seq_tokens{};
};

struct KVCacheConfig {
  std::int64_t layers = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  /// The default is `head_dim`.
  std::optional<std::int64_t> value_dim{};
  /// The type of `q`, `k` and `v`.
  DType dtype = DType::kBFloat16;
  std::int64_t page_size = 16;
  KVCacheLimits limits{};
  /// With it, `attend` takes `q` and `k` unrotated.
  std::optional<Rope> rope{};
  /// Stores keys unrotated, and rotates them by their place in the cache when they are attended to.
  bool inline_rope = false;
  /// Stores keys and values as e4m3.
  std::optional<Fp8Scales> fp8_scales{};
};

struct SequenceOptions {
  /// A query sees the first `sinks` tokens and the last `window`, its own among them. Pages with
  /// neither are freed.
  std::optional<std::int64_t> window{};
  std::int64_t sinks = 0;
};

/// The new tokens of some sequences, with room reserved in every layer. It serves until the cache
/// next changes.
class SPARSETILE_API Step {
 public:
  /// Stores `k` and `v [T, Hkv, D]` in the layer, then attends causally with `q [T, Hq, D]`. Rows
  /// past the step's tokens are padding. Of the options, the cache sets those that describe the
  /// batch and the pages. Mask and score functions see true positions, and `b` counts the step's
  /// sequences.
  ///
  /// A captured graph of these calls may be replayed after any later `begin` of at most `T` tokens.
  void attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
              const AttentionResult& result, const AttentionOptions& options = {},
              const Context& context = {}) const;

  /// The workspace that the same call needs on `stream`. It is more while that is being captured.
  std::size_t attend_workspace_bytes(std::int64_t layer, const Tensor& q, const Tensor& k,
                                     const Tensor& v, const AttentionResult& result,
                                     const AttentionOptions& options, void* stream) const;

 private:
  friend class KVCache;
  Step(std::shared_ptr<kv::State> state, std::uint64_t version);

  std::shared_ptr<kv::State> state_;
  std::uint64_t version_;
};

/// Keys and values of many sequences, in pages of the caller's memory. A call that throws leaves it
/// as it was. Calls that take a context are ordered only by their streams, and but for
/// `Step::attend` they need no workspace and cannot be captured in a graph.
class SPARSETILE_API KVCache {
 public:
  /// Checks the configuration and gives the size of its memory.
  static std::int64_t memory_bytes(const KVCacheConfig& config);

  /// `memory` is contiguous uint8 `[memory_bytes(config)]`, 16-byte aligned and of any content. Its
  /// device picks the back end, and it must outlive the cache and its steps.
  KVCache(const KVCacheConfig& config, const Tensor& memory, const Context& context = {});

  /// A copy of `source`'s sequences under other limits, in new memory on the same device.
  KVCache(const KVCache& source, const KVCacheLimits& limits, const Tensor& memory,
          const Context& context = {});

  KVCache(const KVCache&) = delete;
  KVCache& operator=(const KVCache&) = delete;
  KVCache(KVCache&&) noexcept = default;
  KVCache& operator=(KVCache&&) noexcept = default;
  ~KVCache() = default;

  void add(std::int64_t seq, const SequenceOptions& options = {});
  /// Adds `child` with the first `position` tokens of `parent`, by default all, and its window.
  /// They share pages until one of them writes.
  void fork(std::int64_t parent, std::int64_t child, std::optional<std::int64_t> position = {});
  /// Takes the last `count` tokens off.
  void pop(std::int64_t seq, std::int64_t count);
  void remove(std::int64_t seq);

  /// Reserves room for `lengths[i]` new tokens of `seqs[i]`, or throws CacheFull. Unless
  /// `parents[i]` is empty, it makes those tokens a draft tree: each names an earlier one, or -1.
  Step begin(std::span<const std::int64_t> seqs, std::span<const std::int64_t> lengths,
             std::span<const std::vector<std::int64_t>> parents = {}, const Context& context = {});
  /// Keeps the path to `leaf` of the sequence's draft tree, or none of it for -1.
  void accept(std::int64_t seq, std::int64_t leaf, const Context& context = {});

  /// Copies a layer's keys and values as they are stored to `k` and `v [read_length, Hkv, D]`.
  void read(std::int64_t seq, std::int64_t layer, const Tensor& k, const Tensor& v,
            const Context& context = {}) const;
  /// Of a windowed sequence, only the sinks and the window are read.
  std::int64_t read_length(std::int64_t seq) const;

  /// Counts the tokens that a window has left behind, too.
  std::int64_t length(std::int64_t seq) const;
  std::int64_t free_pages() const;
  const KVCacheConfig& config() const;

 private:
  std::shared_ptr<kv::State> state_;
};

}  // namespace sparsetile
