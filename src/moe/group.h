#pragma once

#include <string_view>
#include <vector>

#include "moe/kernels/protocol.h"
#include "sparsetile/moe.h"

namespace sparsetile::moe {

/// Checked options, and what follows from them. It is the same on every rank.
class Group {
 public:
  /// Throws InvalidArgument or Unsupported.
  Group(std::string_view operation, int ranks, GroupOptions options);

  const GroupOptions& options() const { return options_; }
  bool on_gpu() const { return options_.device.type != DeviceType::kCpu; }

  int ranks() const { return static_cast<int>(options_.nodes.size()); }
  int nodes() const { return static_cast<int>(members_.size()); }
  int node_of(int rank) const { return options_.nodes[rank]; }
  /// A node's ranks, ascending.
  const std::vector<int>& members(int node) const { return members_[node]; }
  /// The rank's place among them.
  int member_of(int rank) const { return member_of_[rank]; }
  int home_of(int rank) const { return Seat::of(node_of(rank), member_of(rank), 0).home(); }

  /// The rank of `node` through which the tokens of `source` come and go. On its own node, a rank
  /// is its own forwarder.
  int forwarder(int source, int node) const {
    return members_[node][member_of(source) % members_[node].size()];
  }
  /// The sources that a rank forwards for, ascending. Each has a lane in its buffers.
  const std::vector<int>& lanes(int rank) const { return lanes_[rank]; }

  const std::vector<int>& experts_of(int rank) const { return experts_[rank]; }
  /// Absent for an id out of range.
  Seat seat_of(i64 expert) const {
    return expert >= 0 && expert < options_.experts ? seats_[expert] : Seat{};
  }

  Shelves shelves() const;
  i64 capacity(int rank) const;
  bool can_overflow() const;

  /// A call moves `round_tokens` of each rank's tokens at a time, through a ring of `slots`.
  int round_tokens() const { return round_tokens_; }
  int rounds() const { return ceil_div(static_cast<int>(options_.max_tokens), round_tokens_); }
  int slots() const { return round_tokens_ < *options_.ring_tokens ? 2 : 1; }

  WireRow wire_row(Cargo cargo) const;
  /// The widest that a dispatch may have.
  int dispatch_stride() const;
  WireRow sum_row() const;

  /// Throws the error that a fault stands for. A time-out's ends with `remark`.
  [[noreturn]] void raise(Fault fault, std::string_view remark = {}) const;

 private:
  void check_sizes(std::string_view operation, int ranks) const;
  void place_ranks(std::string_view operation, int ranks);
  void place_experts(std::string_view operation);
  void size_buffers(std::string_view operation);
  i64 most_local_experts() const;
  i64 most_entries() const { return ranks() * options_.max_tokens * options_.top_k; }
  i64 worst_capacity() const;

  GroupOptions options_;
  std::vector<std::vector<int>> members_;
  std::vector<int> member_of_;
  std::vector<std::vector<int>> lanes_;
  std::vector<std::vector<int>> experts_;
  std::vector<Seat> seats_;
  int round_tokens_ = 1;
};

}  // namespace sparsetile::moe
