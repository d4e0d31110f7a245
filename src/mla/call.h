#pragma once

// A call of sparse_mla or dense_mla as the caller gave it, and its checks.

#include <array>

#include "core/checks.h"
#include "mla/problem.h"

namespace sparsetile::mla {

/// One set of keys. For pages, `kv` is their data.
struct SourceArguments {
  Argument kv{};
  const Pages* pages = nullptr;
  Argument indices{};
  Argument lengths{};
  Argument block_table{};
  Argument kv_lengths{};
  std::string_view kv_stride_name = "kv_stride";
  std::int64_t kv_stride = 1;
};

/// Points into the caller's arguments. What was left out has a null tensor.
struct Call {
  std::string_view operation;
  const SparseMlaOptions& options;
  Argument q;
  SourceArguments source;
  SourceArguments extra{};
  Argument sink{};
  Argument q_offsets{};
  Argument q_starts{};

  Checks check() const { return Checks(operation); }
  bool flat() const { return q->rank() == 3; }
  std::array<Argument, 13> inputs() const;
  Dims out_shape() const;
};

inline const Tensor* if_given(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

std::array<Argument, 3> named(const SparseMlaResult& result);

/// All of the problem but its results. Looks at no address.
Problem describe(const Call& call);
Problem describe(const Call& call, const SparseMlaResult& result);

/// For SPARSETILE_CHECK: waits for the stream, and throws for the first value out of range.
void check_values(const Call& call, const Problem& problem, void* stream);

}  // namespace sparsetile::mla
