#pragma once

// Checks the arguments of the indexer's operations, and brings them to one form.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/checks.h"
#include "indexer/problem.h"

namespace sparsetile::indexer {

/// The inputs of the scores as the caller gave them. They must outlive this.
class ScoringInputs {
 public:
  ScoringInputs(const Checks& check, const Tensor& q, const IndexKeys& k, const Tensor& weights,
                const IndexerOptions& options);

  const Scoring& scoring() const { return scoring_; }
  std::array<Argument, 8> all() const {
    return {q_, k_, weights_, k_scale_, starts_, ends_, block_table_, q_starts_};
  }

  /// That of a result with `width` numbers for each query.
  Dims result_shape(std::int64_t width) const;
  /// Checks a result, and gives it as `[B, S, width]`.
  Tensor result(const Argument& argument, DType dtype, std::int64_t width) const;

  /// For SPARSETILE_CHECK: throws for the first value out of range.
  void check_values(void* stream) const;

 private:
  Tensor batched(const Tensor& tensor) const;
  void add_flat_keys();
  void add_pages(const Pages& pages);
  void add_table();

  const Checks& check_;
  Argument q_, k_, weights_, k_scale_, starts_, ends_, block_table_, q_starts_;
  Scoring scoring_;
};

inline Argument optional_argument(std::string_view name, const std::optional<Tensor>& tensor) {
  return {name, tensor ? &*tensor : nullptr};
}

void check_pick_count(const Checks& check, std::string_view name, std::int64_t count);
void check_columns(const Checks& check, std::int64_t columns);
/// `starts` or `ends`, if given, is integers of shape `rows`.
void check_bound_shape(const Checks& check, const Argument& bound, const Dims& rows);
/// For SPARSETILE_CHECK: `starts` or `ends`, if given, lies within the columns.
void check_bound_values(const Checks& check, const Argument& bound, std::int64_t columns,
                        void* stream);

}  // namespace sparsetile::indexer
