#pragma once

// Which rows pass through a rank on the CPU. A row takes two hops: from its source to a forwarder
// on each node that it needs, and from there to each rank that it needs. Sums come back the same
// way.

#include <span>
#include <vector>

#include "moe/group.h"

namespace sparsetile::moe {

/// One of a token's `top_k` experts.
struct Choice {
  Seat seat;
  float weight = 0;
  /// Its place among this rank's rows, or -1 if the expert is elsewhere.
  i32 row = -1;
};

/// Every rank's choices, in the routes of a dispatch.
class ChoiceTable {
 public:
  static i64 words(const Group& group);

  ChoiceTable(const Group& group, i32* routes) : group_(group), routes_(routes) {}

  /// Comes first: it says where each source's choices lie.
  void set_token_counts(std::span<const i64> counts);
  int tokens(int source) const { return first_token(source + 1) - first_token(source); }
  /// Those of `count` tokens from `token` on.
  std::span<Choice> choices(int source, int token, int count = 1) const;

  i64 used_words() const;

  /// Marks the table as finished. `rows` is the end of the last row in use.
  void seal(u32 signature, u32 serial, i32 rows);
  /// Whether it is as this rank sealed it. Nothing else may be asked of a table that is not.
  bool is_sealed(u32 signature) const;
  u32 serial() const { return static_cast<u32>(routes_[kSerial]); }
  i32 rows() const { return routes_[kRows]; }

 private:
  enum Word : u8 { kChecksum, kSerial, kRows, kFirstTokens };

  i32 first_token(int source) const { return routes_[kFirstTokens + source]; }
  u32 checksum(u32 signature) const;

  const Group& group_;
  i32* routes_;
};

/// The rows at one end of a hop, in one round: a run for each peer.
struct HopEnd {
  struct Row {
    int source;
    int token;
    /// At a sending end, the row that this is a copy of.
    int parent;
  };
  struct Run {
    int peer;
    int first;
    int count;
  };

  std::vector<Row> rows;
  std::vector<Run> runs;
};

/// Peers ascend, by node and then by rank, which is the order of the sums.
struct Paths {
  /// This rank's tokens in the round: the parents of `to_forwarders`.
  int first_token = 0;
  int tokens = 0;
  HopEnd to_forwarders;
  /// The parents of `to_experts`.
  HopEnd from_sources;
  HopEnd to_experts;
  HopEnd from_forwarders;
};

Paths find_paths(const Group& group, int rank, const ChoiceTable& table, int round);

}  // namespace sparsetile::moe
