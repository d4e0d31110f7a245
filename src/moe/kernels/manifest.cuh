#pragma once

// One block writes a source's manifest: how many entries each expert has, and each entry's order
// among them. With those, a receiver knows every row's place before any row has come.
//
// Each warp takes a run of the entries and counts them by expert. A scan over the warps turns the
// counts into first orders, and a second pass hands them out.

#include "device/view.cuh"
#include "moe/kernels/step.cuh"

namespace sparsetile::moe {

ST_DEVICE ExpertAddress address_of_choice(const SendParams& params, int token, int k) {
  const i64 id = device::load_integer(params.ids, token, k);
  if (id < 0 || id >= params.shape.experts) return {nullptr, Seat{}, -1};
  return params.shape.addresses[id];
}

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
    for (int i = thread; i < warps_ * shape_.experts; i += kStepThreads) counts_[i] = 0;
    ptx::sync_block();
    count_entries();
    ptx::sync_block();
    for (int place = thread; place < shape_.experts; place += kStepThreads) {
      store(sizeof(Manifest) + i64{4} * place, scan_over_warps(place));
    }
    if (thread == 0) store(0, Manifest{step, params_.refusal, params_.tokens, params_.cargo});
    ptx::sync_block();
    write_entries();
    if (shape_.compacts) compact();
  }

 private:
  /// Loads in flight in each lane.
  static constexpr int kBatch = 4;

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

  ST_DEVICE ExpertAddress address_at(int entry) const {
    if (entry >= end_) return {nullptr, Seat{}, -1};
    return address_of_choice(params_, entry / shape_.top_k, entry % shape_.top_k);
  }

  ST_DEVICE void count_entries() const {
    ST_NO_UNROLL
    for (int first = first_ + lane_index(); first < end_; first += kBatch * kWarpThreads) {
      int places[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) places[i] = address_at(first + i * kWarpThreads).place;
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (places[i] >= 0) ptx::atomic_add(&count_of(places[i]), 1);
      }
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
    ST_NO_UNROLL
    for (int bit = 1; bit < shape_.experts; bit *= 2) {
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

  ST_DEVICE void write_entries() const {
    ST_NO_UNROLL
    for (int first = first_; first < end_; first += kBatch * kWarpThreads) {
      Entry entries[kBatch];
      int places[kBatch];
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int entry = first + i * kWarpThreads + lane_index();
        const int token = entry / shape_.top_k;
        const ExpertAddress address = address_at(entry);
        const float weight =
            entry < end_ ? device::load_float(params_.weights, token, entry % shape_.top_k) : 0;
        entries[i] = {address.seat, 0, weight, static_cast<u32>(token % shape_.round_tokens)};
        places[i] = address.place;
      }
      ST_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarpThreads >= end_) break;
        const int entry = first + i * kWarpThreads + lane_index();
        entries[i].order = take_order(places[i]);
        if (entry < end_) store(shape_.entries_at + i64{sizeof(Entry)} * entry, entries[i]);
      }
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
