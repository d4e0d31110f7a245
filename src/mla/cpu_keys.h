#pragma once

// Which keys a query takes, and where they lie in host memory.

#include <cstdint>
#include <vector>

#include "core/ragged.h"
#include "mla/problem.h"

namespace sparsetile::mla {

/// A row of `q`, for one group.
struct Query {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t group;
  /// Nothing for a padding row.
  std::optional<RowPlace> place;
};

/// The keys that are present, in the order of their list.
struct KeyAddresses {
  std::vector<const void*> rows;
  /// For FP8 pages only.
  std::vector<const std::byte*> scales;
};

/// A query's list in one source, cut into segments. The cuts depend on that list alone.
class KeyList {
 public:
  static constexpr std::int64_t kMaxSegments = 64;

  KeyList(const Problem& problem, const Source& source, const Query& query);

  const Source& source() const { return source_; }
  std::int64_t segments() const;
  void append(std::int64_t segment, KeyAddresses& keys) const;

 private:
  std::int64_t index(std::int64_t entry) const;
  std::int64_t visible_rows(const Problem& problem) const;
  std::int64_t listed_entries() const;

  const Source& source_;
  const Query& query_;
  /// Indices from this one on are absent.
  std::int64_t visible_ = 0;
  std::int64_t entries_ = 0;
  std::int64_t segment_entries_ = 1;
};

}  // namespace sparsetile::mla
