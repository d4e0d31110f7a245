#pragma once

// The second step of a round of dispatch. A rank reads each token that it needs once from its
// forwarder's lane, and writes it to every local expert that chose it. On the way it lists the sums
// that the combine will make.
//
// An item is one token of one source. A warp takes a few items at a time, each with a team of
// lanes that hold its entries. With few items, several warps share the pieces of a row.

#include "moe/kernels/shelves.cuh"

namespace sparsetile::moe {

using device::Words4;

/// A lane's entry, and its place in its team.
struct TeamEntry {
  int first_lane;
  int k;
  /// The team's lanes.
  u32 team;
  /// False also for lanes past `top_k`.
  bool exists = false;
  int source = 0;
  /// In the round.
  int token = 0;
  Entry entry{};
  /// -1 unless the expert is local.
  int row = -1;

  ST_DEVICE u32 team_votes(bool vote) const { return ptx::ballot(vote) & team; }
};

/// Writes the lists of the routes. A whole warp makes one for its items.
class SumLister {
 public:
  /// Claims the records at once, and `write` needs them only later.
  ST_DEVICE SumLister(const ReceiveParams& params, const TeamEntry& mine, bool lists)
      : params_(params), shape_(params.shape), mine_(mine) {
    if (!lists) return;
    const bool leads = mine.exists && mine.k == 0;
    const bool is_own = mine.source == shape_.rank;
    lane_ = mine.exists ? shape_.peers[mine.source].lane_index : -1;
    on_node_ = mine.team_votes(mine.entry.seat.node() == shape_.node);
    const bool has_rows = mine.team_votes(mine.row >= 0) != 0;
    // With one node these are the results, which tokens without experts need too.
    const bool forwards = lane_ >= 0 && (on_node_ != 0 || shape_.nodes == 1);
    rank_sums_ = ptx::ballot(leads && has_rows);
    node_sums_ = ptx::ballot(leads && forwards);
    token_sums_ = ptx::ballot(leads && is_own && shape_.nodes > 1);
    const u32 crossings = ptx::ballot(leads && forwards && !is_own);
    const int tally = lane_index();
    const u32 counted = tally == kRankSums   ? rank_sums_
                        : tally == kNodeSums ? node_sums_
                                             : crossings;
    if (tally < kTallies && counted != 0) {
      claimed_ = ptx::atomic_add(&shape_.control->tallies[tally], ptx::count_bits(counted));
    }
  }

  ST_DEVICE void write() const {
    const Seat seat = mine_.entry.seat;
    const int ring_row = params_.round % shape_.slots * shape_.round_tokens + mine_.token;
    if (rank_sums_ != 0) {
      store(Level::kRank, rank_sums_, claimed_record(kRankSums, rank_sums_), ring_row,
            {mine_.k, mine_.row, mine_.entry.weight});
    }
    if (node_sums_ != 0) {
      const int ring = lane_ * shape_.members + seat.member();
      const int row =
          seat.node() == shape_.node ? ring * shape_.slots * shape_.round_tokens + ring_row : -1;
      const u32 position =
          ptx::shuffle(mine_.entry.position, on_node_ == 0 ? 0 : ptx::lowest_bit(on_node_));
      store(Level::kNode, node_sums_, claimed_record(kNodeSums, node_sums_),
            on_node_ == 0 ? mine_.token : static_cast<int>(position),
            once_in_order(seat.home(), row));
    }
    if (token_sums_ != 0) {
      // Each node's rows follow one that holds their stamp.
      const int row =
          seat.node() * (shape_.round_tokens + 1) + 1 + static_cast<int>(mine_.entry.position);
      store(Level::kToken, token_sums_, mine_.token, mine_.token,
            once_in_order(seat.node(), seat.present() ? row : -1));
    }
  }

 private:
  struct Term {
    int k;
    int row;
    float weight;
  };

  ST_DEVICE u32 claimed_record(int tally, u32 leaders) const {
    return ptx::shuffle(claimed_, tally) +
           ptx::count_bits(leaders & ((1U << mine_.first_lane) - 1));
  }

  /// Sorts the team's terms by key, and keeps the first of each.
  ST_DEVICE Term once_in_order(int key, int row) const {
    Term term{0, row, 1};
    ST_NO_UNROLL
    for (int k = 0; k < shape_.top_k; ++k) {
      const int other = ptx::shuffle(key, mine_.first_lane + k);
      const bool repeats = other == key && k < mine_.k;
      if (other < key || repeats) ++term.k;
      if (repeats) term.row = -1;
    }
    return term;
  }

  ST_DEVICE void store(Level level, u32 leaders, u32 index, int target_row,
                       const Term& term) const {
    if (!mine_.exists || (leaders & mine_.team) == 0) return;
    const RouteLayout layout{shape_};
    if (index >= layout.records(level)) return;
    i32* const record =
        params_.routes + layout.list_at(params_.round, level) + i64{index} * layout.record_words();
    if (mine_.k == 0) {
      record[0] = mine_.source;
      record[1] = target_row;
    }
    record[2 + 2 * term.k] = term.row;
    record[3 + 2 * term.k] = static_cast<i32>(ptx::float_to_bits(term.weight));
  }

  const ReceiveParams& params_;
  const GroupShape& shape_;
  const TeamEntry& mine_;
  int lane_ = -1;
  u32 on_node_ = 0;
  // The first lanes of the teams that have a sum of each level.
  u32 rank_sums_ = 0;
  u32 node_sums_ = 0;
  u32 token_sums_ = 0;
  /// In lane `t`, the first of this warp's share of tally `t`.
  u32 claimed_ = 0;
};

/// Copies one token to the rows that the lanes in `choosers` hold. A whole warp makes one.
class TokenCopy {
 public:
  /// As many loads in flight as the registers hold.
  static constexpr int kVectors = 14;
  static constexpr int kPieceBytes = kVectors * kWarpVectorBytes;

  ST_DEVICE TokenCopy(const ReceiveParams& params, const u8* wire, u32 choosers, int own_row)
      : params_(params), wire_(wire), choosers_(choosers), own_row_(own_row) {}

  ST_DEVICE void run(int share, int shares) const {
    const int words = share == 0 ? params_.format.scales + params_.format.tags : 0;
    // The first words are on their way while the numbers are copied.
    WordPair pair = load_words(0, words);
    ST_NO_UNROLL
    for (int at = share * kPieceBytes; at < params_.vector_bytes; at += shares * kPieceBytes) {
      copy_piece(at + lane_index() * 16);
    }
    ST_NO_UNROLL
    for (int first = 0; first < words; pair = load_words(first += 2 * kWarpThreads, words)) {
      store_words(first, words, pair);
    }
    if (params_.vector_bytes < params_.format.number_bytes) copy_bytes(share, shares);
  }

 private:
  struct WordPair {
    u32 word[2];
  };

  ST_DEVICE u32 first_row(u32 lanes) const {
    return ptx::shuffle(own_row_, ptx::lowest_bit(lanes));
  }

  ST_DEVICE void copy_piece(int first) const {
    Words4 vectors[kVectors];
    const int left = params_.vector_bytes - first;
    ST_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int at = i * kWarpVectorBytes;
      if (at < left) vectors[i] = *reinterpret_cast<const Words4*>(wire_ + first + at);
    }
    ST_NO_UNROLL
    for (u32 lanes = choosers_; lanes != 0; lanes &= lanes - 1) {
      u8* const row = params_.rows + first_row(lanes) * params_.row_bytes;
      ST_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const int at = i * kWarpVectorBytes;
        if (at < left) *reinterpret_cast<Words4*>(row + first + at) = vectors[i];
      }
    }
  }

  ST_DEVICE void copy_bytes(int share, int shares) const {
    ST_NO_UNROLL
    for (u32 lanes = choosers_; lanes != 0; lanes &= lanes - 1) {
      u8* const row = params_.rows + first_row(lanes) * params_.row_bytes;
      for (int at = params_.vector_bytes + share * kWarpThreads + lane_index();
           at < params_.format.number_bytes; at += shares * kWarpThreads) {
        row[at] = wire_[at];
      }
    }
  }

  ST_DEVICE WordPair load_words(int first, int end) const {
    const auto* const words = reinterpret_cast<const u32*>(wire_ + params_.format.words_at());
    WordPair pair{};
    ST_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int at = first + i * kWarpThreads + lane_index();
      if (at < end) pair.word[i] = words[at];
    }
    return pair;
  }

  ST_DEVICE void store_words(int first, int end, const WordPair& pair) const {
    const int scales = params_.format.scales;
    ST_NO_UNROLL
    for (u32 lanes = choosers_; lanes != 0; lanes &= lanes - 1) {
      const u32 row = first_row(lanes);
      ST_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int at = first + i * kWarpThreads + lane_index();
        if (at >= end) break;
        *(at < scales ? params_.scales.address(row, at)
                      : device::address_of<u32>(params_.tags, row, at - scales)) = pair.word[i];
      }
    }
  }

  const ReceiveParams& params_;
  const u8* const wire_;
  const u32 choosers_;
  const int own_row_;
};

ST_DEVICE void load_item(const ReceiveParams& params, const ShelfPlan& plan, u32 item,
                         bool is_taken, TeamEntry& mine) {
  const GroupShape& shape = params.shape;
  // Items go token by token, so that all lanes are read at once. Each token's sources are turned
  // by a hash, so that no warp keeps meeting the same ones.
  const u32 token = shape.by_ranks.divide(item);
  mine.token = static_cast<int>(token);
  mine.source = static_cast<int>(shape.by_ranks.remainder(item + (token * 0x9E3779B9U >> 20)));
  mine.exists = is_taken && mine.k < shape.top_k && mine.token < plan.tokens(mine.source);
  mine.entry = {};
  mine.row = -1;
  if (!mine.exists) return;
  const auto* const entries =
      reinterpret_cast<const Entry*>(plan.lane(mine.source) + shape.entries_at);
  mine.entry = entries[(params.round * shape.round_tokens + mine.token) * shape.top_k + mine.k];
  if (mine.entry.position >= static_cast<u32>(shape.round_tokens)) mine.entry = {};
  if (mine.entry.seat.home() == shape.home) mine.row = plan.row_of(mine.source, mine.entry);
}

ST_DEVICE void copy_items(const ReceiveParams& params, const ShelfPlan& plan, const TeamEntry& mine,
                          int share, int shares) {
  const u8* const wire = plan.lane(mine.source) + params.shape.ring_at(params.round) +
                         i64{mine.entry.position} * params.format.stride();
  ST_NO_UNROLL
  for (u32 left = ptx::ballot(mine.row >= 0); left != 0;) {
    const int lane = ptx::lowest_bit(left);
    const u32 choosers = left & ptx::shuffle(mine.team, lane);
    left &= ~choosers;
    TokenCopy(params, shuffle_pointer(wire, lane), choosers, mine.row).run(share, shares);
  }
}

ST_DEVICE void receive_items(const ReceiveParams& params, const ShelfPlan& plan) {
  const GroupShape& shape = params.shape;
  u32 most_tokens = 0;
  for (int source = lane_index(); source < shape.ranks; source += kWarpThreads) {
    const auto tokens = static_cast<u32>(plan.tokens(source));
    most_tokens = tokens > most_tokens ? tokens : most_tokens;
  }
  const u32 items = shape.ranks * warp_max(most_tokens);
  if (items == 0) return;

  int team_lanes = 1;
  while (team_lanes < shape.top_k) team_lanes *= 2;
  const u32 workers = ptx::block_count() * kStepWarps;
  const u32 pieces = ceil_div(params.format.words_at(), TokenCopy::kPieceBytes);
  const u32 shares = device::clamp(workers / items, 1U, pieces == 0 ? 1 : pieces);
  const u32 teams = device::clamp<u32>(ceil_div(items, workers), 1, kWarpThreads / team_lanes);
  const u32 team = lane_index() / team_lanes;
  TeamEntry mine{lane_index() & -team_lanes, lane_index() & (team_lanes - 1),
                 ~0U >> (kWarpThreads - team_lanes) << (lane_index() & -team_lanes)};
  ST_NO_UNROLL
  for (u32 task = device::warp_index() * ptx::block_count() + ptx::block_index();
       task < ceil_div(items, teams) * shares; task += workers) {
    const u32 item = task / shares * teams + team;
    const auto share = static_cast<int>(task % shares);
    load_item(params, plan, item, team < teams && item < items, mine);
    const SumLister lister(params, mine, share == 0);
    if (params.cargo != Cargo::kNothing) {
      copy_items(params, plan, mine, share, static_cast<int>(shares));
    }
    lister.write();
  }
}

ST_DEVICE void receive(const ReceiveParams& params) {
  const Step step(params.shape, params.orders);
  const ShelfPlan plan(params);
  const bool reports = params.round == 0 && ptx::block_index() == ptx::block_count() - 1;
  if (!step.begin()) {
    if (reports) plan.report_fault(step.failure());
    return;
  }
  if (!params.refused && !plan.make(step, reports)) receive_items(params, plan);
  if (!step.finish() || params.refused) return;
  i32* const tallies = params.routes + RouteLayout{params.shape}.tallies_at(params.round);
  ST_UNROLL
  for (int tally = 0; tally < kTallies; ++tally) {
    tallies[tally] = static_cast<i32>(step.take_tally(tally));
  }
}

}  // namespace sparsetile::moe
