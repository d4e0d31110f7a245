#pragma once

// The messages between nodes, for ranks that cannot reach one another's windows. A transport needs
// their sizes on the host: they are whole buffers, unless the counts have been read back.

#include <optional>
#include <vector>

#include "moe/window.h"

namespace sparsetile::moe {

struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;

  i64 sent_bytes() const;
};

/// The rows of a dispatch, `[rounds, nodes + lanes]`: those to each node, then those into each
/// lane. Its combine sends as many the other way.
using RowCounts = std::vector<i32>;

class Crossings {
 public:
  /// Both must outlive it.
  Crossings(const Group& group, const WindowMap& map) : group_(group), map_(map) {}

  /// Whole buffers, or none of their rows if the group compacts.
  RowCounts unread_counts() const;

  struct Manifests {
    RowCounts counts;
    /// By lane. Ranks that disagree on it must still agree on the sizes of their messages.
    std::vector<Cargo> cargo;
    /// A source whose manifest has not come.
    std::optional<int> missing;
  };
  /// Waits for the stream, which has exchanged the manifests.
  Manifests read_manifests(int device, void* stream) const;

  void add_manifests(Exchange& exchange) const;
  /// `lane_cargo` is empty for whole buffers.
  void add_tokens(Exchange& exchange, int round, const RowCounts& counts, Cargo cargo,
                  const std::vector<Cargo>& lane_cargo) const;
  Exchange sums(int round, const RowCounts& counts) const;

 private:
  i64 count_at(int round, int column) const {
    return i64{round} * (map_.shape.nodes + map_.shape.lanes) + column;
  }

  const Group& group_;
  const WindowMap& map_;
};

}  // namespace sparsetile::moe
