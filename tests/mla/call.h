#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "mla/case.h"

namespace sparsetile::test {

/// What `sparse_mla` is given.
struct Arguments {
  Tensor q;
  Tensor kv;
  Tensor indices;
  SparseMlaResult result;
  SparseMlaOptions options;
};

/// The tensors of a case, in the batched form. All that the call must not use holds NaN, or in an
/// integer tensor points at a row of NaN where there is one.
struct Call {
  explicit Call(const Case& spec);

  /// Poisons the results, and gives views on the device in the case's form.
  Arguments arguments(Device device);

  /// Calls with a poisoned workspace of the stated size, and fetches the results.
  void run(const Arguments& in);
  void run(Device device) { run(arguments(device)); }
  void run_with_workspace(std::size_t bytes, const std::function<void(const Context&)>& operation);
  void fetch_results();

  /// The entries of a list that its length keeps and that name a row.
  std::vector<std::int64_t> picked_rows(std::int64_t list) const;
  /// The row of `kv`, as an Array numbers it, that an index of a list names.
  std::int64_t kv_row(std::int64_t list, std::int64_t index) const;

  Case spec;
  Array q, kv, indices, lengths, sink, q_offsets;
  /// The option, when it is one number.
  std::optional<std::int64_t> q_offset;
  Array out, lse, max_logits;
  /// Makes `matches_reference` compare every row, however long that takes.
  bool check_every_row = false;
};

/// Whether the results obey the accuracy rule, with all of them written and nothing around them.
/// A large call has every list checked, on some of its heads.
testing::AssertionResult matches_reference(const Call& call);

using KeyRows = std::vector<std::vector<float>>;

/// As above, where each list sees the keys that `keys_of` gives, about `most_keys` at most.
testing::AssertionResult matches_reference(
    const Call& call, std::int64_t most_keys,
    const std::function<KeyRows(std::int64_t list)>& keys_of);

/// Runs the case and compares.
testing::AssertionResult is_right(const Case& spec, Device device);

}  // namespace sparsetile::test
