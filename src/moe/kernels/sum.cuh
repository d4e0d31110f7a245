#pragma once

// One step of a round of combine: the sums of one level, from the list that the dispatch left. An
// expert rank's go to the ring of the token's forwarder, and a forwarder's to the token's rank or
// to an outbox.
//
// Each rank opens with a note to its peers, which says what it combines and whether it can. A
// forwarder passes on its node's verdict in the stamp of its rows, so that every rank hears of it.

#include "moe/kernels/reduce.cuh"
#include "moe/kernels/step.cuh"

namespace sparsetile::moe {

/// The reducer's policy. Routes are the caller's memory, so every number in them is checked.
struct ListedSums {
  const SumParams& params;
  const i32* records;
  int record_words;

  ST_DEVICE Target target(i64 index) const {
    const GroupShape& shape = params.shape;
    const auto rank = static_cast<u32>(records[index * record_words]);
    const auto row = static_cast<u32>(records[index * record_words + 1]);
    if (params.is_last) {
      if (row >= params.out.count) return {};
      return {params.out.start + row * params.out.row_bytes, params.out.step};
    }
    const bool of_rank = params.level == Level::kRank;
    if (rank >= static_cast<u32>(shape.ranks) ||
        row >= static_cast<u32>((of_rank ? shape.slots : 1) * shape.round_tokens)) {
      return {};
    }
    u8* const rows = of_rank ? shape.peers[rank].rank_sums : shape.peers[rank].node_sums;
    return {rows == nullptr ? nullptr : rows + i64{row} * params.format.stride()};
  }

  ST_DEVICE Source source(i64 index, int k) const {
    const i32* const term = records + index * record_words + 2 + 2 * k;
    const auto row = static_cast<u32>(term[0]);
    const float weight = ptx::bits_to_float(static_cast<u32>(term[1]));
    if (row >= params.terms.count) return {};
    return {params.terms.start + row * params.terms.row_bytes, weight, params.terms.step};
  }
};

/// So that the results of a failed call are never taken for sums.
ST_DEVICE void fill_results_with_nan(const SumParams& params) {
  if (!params.is_last) return;
  ST_NO_UNROLL
  for (i64 row = ptx::block_index(); row < params.out.count; row += ptx::block_count()) {
    auto* const numbers = reinterpret_cast<u16*>(params.out.start + row * params.out.row_bytes);
    ST_NO_UNROLL
    for (int i = ptx::thread_index(); i < params.shape.hidden; i += kStepThreads) {
      numbers[i * params.out.step] = 0x7FFF;
    }
  }
}

/// What this rank knows of its own call.
struct OwnCall {
  /// After a failed dispatch there is nothing to combine, as every rank knows: no step is taken.
  bool is_void = false;
  Stamp note{};
  u32 sums = 0;
  u32 crossings = 0;
};

ST_DEVICE OwnCall read_own_call(const SumParams& params, const Step& step) {
  const GroupShape& shape = params.shape;
  OwnCall own;
  own.note = {step.call_start() + 1, 0, params.refusal};
  const i32* const routes = params.routes;
  if (routes == nullptr) return own;
  const RouteLayout layout{shape};
  const i32* const tallies = routes + layout.tallies_at(params.round);
  const u32 listed = params.level == Level::kToken
                         ? static_cast<u32>(params.out.count)
                         : tallies[params.level == Level::kRank ? kRankSums : kNodeSums];
  own.sums = listed < layout.records(params.level) ? listed : layout.records(params.level);
  own.crossings = tallies[kCrossings];
  own.note.dispatch = static_cast<u32>(routes[RouteLayout::kDispatch]);
  const bool is_ours = static_cast<u32>(routes[RouteLayout::kSignature]) == shape.signature;
  const bool fits = (routes[RouteLayout::kTokens] == params.tokens) &
                    (routes[RouteLayout::kRows] <= params.expert_rows);
  own.is_void = is_ours & (routes[RouteLayout::kFailed] != 0);
  if (!own.note.fault && !(is_ours && fits)) {
    own.note.fault = step.fault(Trouble::kWrongRoutes, shape.rank);
  }
  return own;
}

ST_DEVICE void send_notes(const SumParams& params, const Stamp& note) {
  const GroupShape& shape = params.shape;
  if (params.round != 0 || ptx::block_index() != 0 || ptx::thread_index() >= shape.ranks) return;
  if (Control* const peer = shape.peers[ptx::thread_index()].control)
    peer->notes[shape.rank] = note;
}

/// What the peers' notes say, and on the last level the stamps from other nodes. All threads call.
ST_DEVICE Fault hear_verdict(const SumParams& params, const Step& step, const Stamp& own) {
  const GroupShape& shape = params.shape;
  const int thread = ptx::thread_index();
  Fault fault;
  int other = -1;
  if (thread < shape.ranks && shape.peers[thread].control != nullptr) {
    const Stamp note = shape.control->notes[thread];
    fault = note.step == own.step ? note.fault : step.fault(Trouble::kOutOfOrder, thread);
    if (note.dispatch != own.dispatch) other = thread;
  }
  if (params.level == Level::kToken && thread < shape.nodes &&
      shape.outboxes[thread].is_exchanged) {
    const int forwarder = shape.outboxes[thread].forwarder;
    const i64 first_row = i64{thread} * (shape.round_tokens + 1) + 1;
    const Stamp stamp = stamp_before(params.terms.start + first_row * params.terms.row_bytes);
    const Fault theirs = step.fault_of_crossing(stamp, forwarder);
    if (!fault || theirs.is_fatal()) fault = theirs;
    if (stamp.dispatch != own.dispatch) other = forwarder;
  }
  if (fault.is_fatal()) declare_failure(shape, fault);
  if (!fault && other >= 0 && !own.fault) fault = step.fault(Trouble::kOtherDispatch, other);
  return first_fault(fault, *reinterpret_cast<StepScratch*>(ptx::shared_memory()));
}

ST_DEVICE void stamp_node_sums(const SumParams& params, const Stamp& stamp) {
  const GroupShape& shape = params.shape;
  if (!params.orders.before_exchange || ptx::block_index() != 0) return;
  if (ptx::thread_index() >= shape.lanes) return;
  stamp_before(shape.peers[shape.lane_sources[ptx::thread_index()]].node_sums) = stamp;
}

template <Half kType, ReducePath kPath>
ST_DEVICE void sum(const SumParams& params) {
  const GroupShape& shape = params.shape;
  const Step step(shape, params.orders);
  const OwnCall own = read_own_call(params, step);
  u32* const turns = reinterpret_cast<StepScratch*>(ptx::shared_memory())->sums;
  if (ptx::thread_index() == 0) *turns = 0;
  if (own.is_void || !step.begin()) {
    if (leads_grid()) shape.control->owes_combine = 0;
    stamp_node_sums(params, {0, 0, step.failure()});
    fill_results_with_nan(params);
    return;
  }
  Fault fault = own.note.fault;
  if (params.level == Level::kRank) {
    send_notes(params, own.note);
  } else {
    fault = hear_verdict(params, step, own.note);
    stamp_node_sums(params, {step.number() + 1, own.note.dispatch, fault});
  }
  if (params.is_last && fault && !fault.is_fatal() && !params.refusal && leads_grid()) {
    keep_first(&shape.status->passing, fault);
  }
  if (params.level == Level::kNode && leads_grid()) {
    const i64 crossings = fault ? 0 : own.crossings;
    shape.control->combine_bytes.payload += crossings * params.format.payload_bytes();
    shape.control->combine_bytes.wire += params.cost.fixed + crossings * params.cost.per_row;
  }

  if (const int warp = device::warp_index(); fault) {
    fill_results_with_nan(params);
  } else if (warp < sum_warps(kPath)) {
    const RouteLayout layout{shape};
    RowReducer<kType, kPath> reducer(ptx::shared_memory() + sizeof(StepScratch) +
                                     warp * reduce_warp_bytes(kPath));
    reducer.run(ListedSums{params, params.routes + layout.list_at(params.round, params.level),
                           layout.record_words()},
                {own.sums, shape.hidden, shape.top_k},
                {ptx::block_index(), ptx::block_count(), turns, sum_warps(kPath)});
  }
  step.finish();
}

}  // namespace sparsetile::moe
