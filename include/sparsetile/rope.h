#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

namespace rope {
struct Spectrum;
}

/// The entries of transformers' `rope_parameters`. A type ignores those that it does not use.
struct RopeParameters {
  /// "default", "linear", "dynamic", "llama3", "yarn" or "longrope".
  std::string rope_type = "default";
  double rope_theta = 10000;
  /// The share of each head, from its start, that is rotated.
  double partial_rotary_factor = 1;
  std::optional<double> factor{};
  std::optional<std::int64_t> original_max_position_embeddings{};
  // yarn and longrope
  std::optional<double> attention_factor{};
  // llama3
  std::optional<double> low_freq_factor{};
  std::optional<double> high_freq_factor{};
  // yarn
  std::optional<double> beta_fast{};
  std::optional<double> beta_slow{};
  std::optional<double> mscale{};
  std::optional<double> mscale_all_dim{};
  bool truncate = true;
  // longrope
  std::vector<double> short_factor{};
  std::vector<double> long_factor{};
};

struct RopeOptions {
  /// The model's length. "dynamic" needs it, and other types take defaults from it.
  std::optional<std::int64_t> max_position_embeddings{};
  /// Pair `i` is numbers `2i` and `2i + 1`, and not `i` and `i + pairs`.
  bool interleaved = false;
};

/// A rotary position embedding. It holds no device memory, and is cheap to copy.
class SPARSETILE_API Rope {
 public:
  explicit Rope(std::int64_t head_dim, const RopeParameters& parameters = {},
                const RopeOptions& options = {});

  /// Rotates `x [T, H, D]` to `positions [T]`, into `out`, which may be `x`. "dynamic" and
  /// "longrope" go by `length`, whose default is the largest position plus 1. Needs no workspace.
  void apply(const Tensor& x, const Tensor& positions, const Tensor& out,
             std::optional<std::int64_t> length = {}, const Context& context = {}) const;

  std::int64_t head_dim() const { return head_dim_; }
  const rope::Spectrum& spectrum() const { return *spectrum_; }

 private:
  std::int64_t head_dim_;
  std::shared_ptr<const rope::Spectrum> spectrum_;
};

}  // namespace sparsetile
