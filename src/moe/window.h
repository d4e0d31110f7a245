#pragma once

// A rank's device memory, and the tables through which its kernels find its own and its peers'.

#include <cstddef>
#include <span>
#include <vector>

#include "moe/group.h"
#include "moe/kernels/params.h"

namespace sparsetile::moe {

/// Offsets in one rank's window, which begins with its Control.
struct WindowLayout {
  WindowLayout(const Group& group, int rank);

  /// With null for its pointers.
  GroupShape shape{};
  i64 lane_bytes = 0;
  /// A row for a stamp, and one round's sums.
  i64 sums_bytes = 0;
  /// Between one expert rank and one lane.
  i64 sum_ring_bytes = 0;

  i64 peers = 0, outboxes = 0, addresses = 0, lane_sources = 0;
  /// Tokens arrive in lanes. Those for an exchange wait in a lane of their own for each other node.
  i64 lanes = 0, outgoing_lanes = 0;
  /// `[lanes, members]` rings of sums from this node's ranks.
  i64 rank_sums = 0;
  /// Sums from each node for this rank's tokens, and those for an exchange, for each other lane.
  i64 node_sums = 0, outgoing_sums = 0;
  i64 bytes = 0;
};

/// Where one rank finds things, given every window that it maps.
struct WindowMap {
  WindowMap(const Group& group, int rank, std::span<std::byte* const> windows);

  /// Copies the tables into the window.
  void upload(int device) const;

  /// The first row of the sums that come from a node.
  u8* node_sums(int node) const;

  WindowLayout layout;
  u8* window;
  /// Whether other nodes are reached by exchanges.
  bool exchanges = false;
  std::vector<Peer> peers;
  std::vector<Outbox> outboxes;
  std::vector<ExpertAddress> addresses;
  std::vector<i32> lane_sources;
  /// With its tables and its control. The status and the signature are the engine's to add.
  GroupShape shape;
};

}  // namespace sparsetile::moe
