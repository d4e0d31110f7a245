#pragma once

// One block writes a source's manifest: how many entries each expert has, and each entry's order
// among them. With those, a receiver knows every row's place before any row has come.
//
// Each warp takes a run of the entries and counts them by expert. A scan over the warps turns the
// counts into first orders, and a second pass hands them out.

#include "device/view.cuh"
#include "moe/kernels/step.cuh"

namespace sparsetile::moe {

/// An expert's id as two words, so that nothing waits for the load until `address` is asked for.
struct ExpertId {
  u32 low = ~0U;
  u32 high = 0;

  static ST_DEVICE ExpertId load(const SendParams& params, int token, int k, bool exists) {
    const bool is_wide = params.ids.type == device::Scalar::kInt64;
    const u32* const words = static_cast<const u32*>(params.ids.data);
    const i64 at = device::offset_of(params.ids, token, k) * (is_wide ? 2 : 1);
    ExpertId id;
    if (exists) id.low = words[at];
    if (exists && is_wide) id.high = words[at + 1];
    return id;
  }

  ST_DEVICE ExpertAddress address(const GroupShape& shape) const {
    if (high != 0 || low >= static_cast<u32>(shape.experts)) return {nullptr, Seat{}, -1};
    return shape.addresses[low];
  }
};

ST_DEVICE u8* own_lane(const GroupShape& shape) { return shape.outboxes[shape.node].lane; }

class ManifestWriter {
 public:
  ST_DEVICE ManifestWriter(const SendParams& params, u32* counts)
      : params_(params),
        shape_(params.shape),
        counts_(counts),
        warps_(route_warps(shape_.experts)),
        warp_(device::warp_index()) {
    const int entries = params.tokens * shape_.top_k;
    const int run = round_up(ceil_div(entries, warps_), kWarpThreads);
    first_ = warp_ < warps_ ? warp_ * run : 0;
    end_ = warp_ >= warps_ ? 0 : (entries - first_ < run ? entries : first_ + run);
  }

  /// All threads call it. `step` is the one that sends the manifest.
  ST_DEVICE void write(u64 step) const {
    const int thread = ptx::thread_index();
    // In decode this is all that a warp has, and serves both passes.
    const Batch opening = load_batch(first_, true);
    ST_NO_UNROLL
    for (int i = thread; i < warps_ * shape_.experts; i += kStepThreads) counts_[i] = 0;
    ptx::sync_block();
    count_entries(opening);
    ST_NO_UNROLL
    for (int first = first_ + kBatchEntries; first < end_; first += kBatchEntries) {
      count_entries(load_batch(first, false));
    }
    ptx::sync_block();
    for (int place = thread; place < shape_.experts; place += kStepThreads) {
      store(sizeof(Manifest) + i64{4} * place, scan_over_warps(place));
    }
    if (thread == 0)
      store(0, Manifest{step, params_.refusal, params_.tokens, static_cast<i64>(params_.cargo)});
    ptx::sync_block();
    Batch batch = opening;
    ST_NO_UNROLL
    for (int first = first_; first < end_; first += kBatchEntries) {
      const Batch next = load_batch(first + kBatchEntries, true);
      write_entries(first, batch);
      batch = next;
    }
    if (shape_.compacts) compact();
  }

 private:
  /// Loads in flight in each lane.
  static constexpr int kBatch = 4;
  static constexpr int kBatchEntries = kBatch * kWarpThreads;

  struct Batch {
    Seat seats[kBatch];
    int places[kBatch];
    float weights[kBatch];
  };

  /// An exchange sends the copy in this rank's own lane.
  template <class T>
  ST_DEVICE void store(i64 offset, const T& value) const {
    ST_NO_UNROLL
    for (int node = 0; node < shape_.nodes; ++node) {
      const Outbox outbox = shape_.outboxes[node];
      if (!outbox.is_exchanged) *reinterpret_cast<T*>(outbox.lane + offset) = value;
    }
  }

  ST_DEVICE u32& count_of(int place) const { return counts_[warp_ * shape_.experts + place]; }

  ST_DEVICE Batch load_batch(int first, bool with_weights) const {
    Batch batch{};
    ExpertId ids[kBatch];
    const auto for_each_entry = [&](const auto& visit) {
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int entry = first + i * kWarpThreads + lane_index();
        const auto token = static_cast<int>(shape_.by_top_k.divide(entry));
        visit(i, token, entry - token * shape_.top_k, entry < end_);
      }
    };
    for_each_entry([&](int i, int token, int k, bool exists) {
      ids[i] = ExpertId::load(params_, token, k, exists);
    });
    if (with_weights && params_.weights.type == device::Scalar::kFloat32) {
      for_each_entry([&](int i, int token, int k, bool exists) {
        if (exists) batch.weights[i] = *device::address_of<float>(params_.weights, token, k);
      });
    } else if (with_weights) {
      for_each_entry([&](int i, int token, int k, bool exists) {
        if (exists) batch.weights[i] = device::load_float(params_.weights, token, k);
      });
    }
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const ExpertAddress address = ids[i].address(shape_);
      batch.seats[i] = address.seat;
      batch.places[i] = address.place;
    }
    return batch;
  }

  ST_DEVICE void count_entries(const Batch& batch) const {
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (batch.places[i] >= 0) ptx::atomic_add(&count_of(batch.places[i]), 1);
    }
  }

  /// Gives the total.
  ST_DEVICE u32 scan_over_warps(int place) const {
    u32 total = 0;
    for (int warp = 0; warp < warps_; ++warp) {
      u32& count = counts_[warp * shape_.experts + place];
      const u32 own = count;
      count = total;
      total += own;
    }
    return total;
  }

  /// The whole warp calls it, with the places of 32 consecutive entries.
  ST_DEVICE u32 take_order(int place) const {
    u32 alike = ptx::ballot(place >= 0);
    ST_UNROLL
    for (int bit = 1; bit < kMaxExperts; bit *= 2) {
      const u32 set = ptx::ballot((place & bit) != 0);
      alike &= (place & bit) != 0 ? set : ~set;
    }
    const u32 earlier = alike & ((1U << lane_index()) - 1);
    const u32 first = place < 0 ? 0 : count_of(place);
    ptx::sync_warp();
    if (place >= 0 && earlier == 0) count_of(place) = first + ptx::count_bits(alike);
    ptx::sync_warp();
    return first + ptx::count_bits(earlier);
  }

  ST_DEVICE void write_entries(int first, const Batch& batch) const {
    ST_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpThreads >= end_) break;
      const int entry = first + i * kWarpThreads + lane_index();
      const u32 order = take_order(batch.places[i]);
      const u32 position = shape_.by_round_tokens.remainder(shape_.by_top_k.divide(entry));
      if (entry >= end_) continue;
      store(shape_.entries_at + i64{sizeof(Entry)} * entry,
            Entry{batch.seats[i], order, batch.weights[i], position});
    }
  }

  /// Numbers the tokens that cross to each node in each round. Any order will do.
  ST_DEVICE void compact() const {
    const int thread = ptx::thread_index();
    u8* const lane = own_lane(shape_);
    ptx::sync_block();
    ST_NO_UNROLL
    for (int round = 0; round < shape_.rounds; ++round) {
      if (thread < shape_.nodes) counts_[thread] = 0;
      ptx::sync_block();
      for (int i = thread; i < shape_.tokens_in(round, params_.tokens); i += kStepThreads) {
        const i64 token = i64{round} * shape_.round_tokens + i;
        number_token(reinterpret_cast<Entry*>(lane + shape_.entries_at) + token * shape_.top_k);
      }
      ptx::sync_block();
      auto* const crossings = reinterpret_cast<u32*>(lane + shape_.crossings_at());
      if (thread < shape_.nodes) crossings[round * shape_.nodes + thread] = counts_[thread];
    }
  }

  ST_DEVICE void number_token(Entry* entries) const {
    ST_NO_UNROLL
    for (int k = 0; k < shape_.top_k; ++k) {
      const int node = entries[k].seat.node();
      if (node < 0 || node == shape_.node) continue;
      int first = 0;
      while (entries[first].seat.node() != node) ++first;
      entries[k].position =
          first < k ? entries[first].position : ptx::atomic_add(&counts_[node], 1);
    }
  }

  const SendParams& params_;
  const GroupShape& shape_;
  /// `[warps, experts]`, in shared memory.
  u32* const counts_;
  const int warps_;
  const int warp_;
  /// This warp's entries.
  int first_;
  int end_;
};

}  // namespace sparsetile::moe
