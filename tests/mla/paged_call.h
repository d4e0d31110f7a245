#pragma once

// Calls of sparse_mla over pages, with a second source or ragged rows, and of dense_mla.

#include "mla/call.h"
#include "support/page_pool.h"

namespace sparsetile::test {

/// What an index names.
enum class Addressing : std::uint8_t { kSlots, kTable, kDense, kTensor };

struct SourceCase {
  PoolShape pool{};
  Addressing addressing = Addressing::kSlots;
  /// Each sequence has room for at least this many.
  std::int64_t tokens = 200;
  std::int64_t picks = 70;
  bool lengths = false;
  std::int64_t kv_stride = 1;
  /// Some indices, table entries and lengths are out of range.
  bool bad_values = false;
  bool any_scale = false;
};

struct PagedCase {
  /// Gives the queries, the results and the options that belong to no source.
  Case queries{.keys = 0, .picks = 0};
  SourceCase source{};
  std::optional<SourceCase> extra{};
  /// If not empty, `q` is flat.
  std::vector<std::int64_t> q_starts{};
  /// The same for all sequences; otherwise each has a random one.
  std::optional<std::int64_t> q_offset{};

  std::int64_t sequences() const {
    return q_starts.empty() ? queries.batch : std::ssize(q_starts) - 1;
  }
  /// Makes the batch ragged, with these counts of queries and then rows of padding.
  void make_ragged(const std::vector<std::int64_t>& counts, std::int64_t padding);
};

std::string to_string(const PagedCase& spec);

/// The plainest case that runs a variant's kernels.
PagedCase plain_paged_case(const mla::Variant& variant, Addressing addressing);

/// A small case that runs a variant's kernels, and is random in all else.
PagedCase random_paged_case(const mla::Variant& variant, Addressing addressing, std::uint64_t seed);

/// What `sparse_mla` is given, or with `kv_lengths`, `dense_mla`.
struct PagedArguments {
  Tensor q;
  MlaKeys kv;
  Tensor indices;
  SparseMlaResult result;
  SparseMlaOptions options;
  std::optional<Tensor> kv_lengths{};
};

/// The tensors of one source. Page 0 belongs to no sequence, and stays NaN as unused slots do.
struct SourceArrays {
  SourceArrays(const PagedCase& call, const SourceCase& spec, Random& random);

  /// The slot that a sequence's index names, or -1. A tensor is held as a page for each batch
  /// entry.
  std::int64_t slot_of(std::int64_t batch, std::int64_t sequence, std::int64_t index) const;

  SourceCase spec;
  std::int64_t sequence_pages;
  PagePool pool;
  Array indices, lengths, table, kv_lengths;
};

struct PagedCall {
  explicit PagedCall(const PagedCase& spec);

  /// Poisons the results, and gives views on the device.
  PagedArguments arguments(Device device);
  void run(const PagedArguments& in);
  void run(Device device) { run(arguments(device)); }

  PagedCase spec;
  Call queries;
  std::vector<SourceArrays> sources;
  Array q_starts, q_offsets;
};

testing::AssertionResult matches_reference(const PagedCall& call);

/// Runs the case and compares.
testing::AssertionResult is_right(const PagedCase& spec, Device device);

}  // namespace sparsetile::test
