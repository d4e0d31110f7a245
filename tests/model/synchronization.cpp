// Warp-wide votes, named barriers, the register pool and mbarriers.

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "block.h"

namespace sparsetile::model {
namespace {

constexpr int kMaxMbarrierCount = (1 << 20) - 1;
/// Stands in an mbarrier's eight bytes, so that a stray write to them shows.
constexpr u64 kMbarrierMark = 0x7FFE'7FFD'7FFC'7FFB;

void release(NamedBarrier& barrier) {
  const bool any = std::any_of(barrier.votes.begin(), barrier.votes.end(),
                               [](const bool* vote) { return *vote; });
  for (bool* vote : barrier.votes) *vote = any;
  barrier.votes.clear();
  running_block().scheduler.wake(barrier.channel);
}

/// Counts a warp, and tells whether it opened the barrier. `threads` is zero for all that have not
/// exited.
bool count_at_barrier(int id, int threads, bool& vote) {
  Block& block = running_block();
  NamedBarrier& barrier = block.named_barriers[id];
  if (!barrier.votes.empty() && barrier.expected_threads != threads) {
    fault("barrier {} is used for both {} and {} threads", id, barrier.expected_threads, threads);
  }
  if (std::ranges::count(barrier.votes, &vote) != 0) fault("a warp is twice at barrier {}", id);
  barrier.expected_threads = threads;
  barrier.votes.push_back(&vote);
  const bool opens =
      std::ssize(barrier.votes) == (threads == 0 ? block.live_warps : threads / kLanes);
  if (opens) release(barrier);
  return opens;
}

bool pass_barrier(int id, int threads, bool vote) {
  if (!count_at_barrier(id, threads, vote)) {
    Block& block = running_block();
    const int expected = threads == 0 ? block.live_warps * kLanes : threads;
    block.scheduler.sleep(
        block.named_barriers[id].channel,
        {"barrier {} of {} threads", static_cast<u32>(id), static_cast<u32>(expected)});
  }
  return vote;
}

void check_barrier(int id, int threads) {
  if (id < 1 || id > 15 || threads <= 0 || threads % kLanes != 0) {
    fault("there is no barrier {} of {} threads", id, threads);
  }
}

/// A warp comes to a barrier as one.
bool sync_at(int id, int threads, bool vote) {
  as_warp("its warp, at a barrier", vote, [&](auto lane) {
    bool any = false;
    for (int i = 0; i < kLanes; ++i) any = any || lane(i);
    any = pass_barrier(id, threads, any);
    for (int i = 0; i < kLanes; ++i) lane(i) = any;
  });
  return vote;
}

void set_registers(int registers, bool grow) {
  as_warp("its warp, at setmaxnreg", registers, [&](auto /*lane*/) {
    Block& block = running_block();
    const int held = block.warp().registers;
    if (registers < 24 || registers > 256 || registers % 8 != 0 ||
        (grow ? registers < held : registers > held)) {
      fault("setmaxnreg cannot {} from {} to {} registers", grow ? "grow" : "shrink", held,
            registers);
    }
    int& spare = block.spare_registers[block.warp_index() % kWarpgroupWarps];
    while (spare < registers - held) {
      block.scheduler.sleep(block.register_pool,
                            {"{} more registers, of which the pool has {}",
                             static_cast<u32>(registers - held), static_cast<u32>(spare)});
    }
    spare -= registers - held;
    block.warp().registers = registers;
    if (!grow) block.scheduler.wake(block.register_pool);
  });
}

}  // namespace

void sync_warp() {
  int nothing = 0;
  as_warp("its warp, at sync_warp", nothing, [](auto /*lane*/) {});
}

u32 shuffle(u32 value, int source_lane) {
  struct Operands {
    u32 value;
    int source_lane;
    u32 result;
  } mine{value, source_lane & (kLanes - 1), 0};
  as_warp("its warp, at a shuffle", mine, [](auto lane) {
    for (int i = 0; i < kLanes; ++i) lane(i).result = lane(lane(i).source_lane).value;
  });
  return mine.result;
}

u32 ballot(bool vote) {
  u32 bits = vote ? 1 : 0;
  as_warp("its warp, at a ballot", bits, [](auto lane) {
    u32 all = 0;
    for (int i = 0; i < kLanes; ++i) all |= lane(i) << i;
    for (int i = 0; i < kLanes; ++i) lane(i) = all;
  });
  return bits;
}

void sync_block() { sync_at(0, 0, false); }

bool sync_threads(int id, int threads, bool vote) {
  check_barrier(id, threads);
  return sync_at(id, threads, vote);
}

void arrive_at(int id, int threads) {
  check_barrier(id, threads);
  as_warp("its warp, at a barrier's arrival", id, [&](auto /*lane*/) {
    Block& block = running_block();
    count_at_barrier(id, threads,
                     block.named_barriers[id].unused_votes[block.warp_index()] = false);
  });
}

void release_block_barrier() {
  Block& block = running_block();
  NamedBarrier& barrier = block.named_barriers[0];
  if (std::ssize(barrier.votes) == block.live_warps) release(barrier);
}

void shrink_registers(int registers) { set_registers(registers, false); }
void grow_registers(int registers) { set_registers(registers, true); }

Mbarrier& mbarrier_at(u32 address) {
  Block& block = running_block();
  const u8* bytes = block.shared("mbarrier", address, 8, 8);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end() || std::memcmp(bytes, &kMbarrierMark, 8) != 0) {
    fault("the mbarrier at offset {} is not initialised, or was overwritten",
          address - kFirstSharedAddress);
  }
  return found->second;
}

void count_on_mbarrier(u32 address, int arrivals, i64 bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes -= bytes;
  if (barrier.missing_arrivals < 0 || std::abs(barrier.missing_bytes) > kMaxMbarrierCount) {
    fault("the mbarrier at offset {} overflows in phase {}: it lacks {} arrivals and {} bytes",
          address - kFirstSharedAddress, barrier.phase, barrier.missing_arrivals,
          barrier.missing_bytes);
  }
  if (barrier.missing_arrivals == 0 && barrier.missing_bytes == 0) {
    barrier.missing_arrivals = barrier.arrivals;
    ++barrier.phase;
    running_block().scheduler.wake(barrier.channel);
  }
}

void mbarrier_init(u32 barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kMaxMbarrierCount) fault("an mbarrier of {} arrivals", arrivals);
  Block& block = running_block();
  std::memcpy(block.shared("mbarrier_init", barrier, 8, 8), &kMbarrierMark, 8);
  Mbarrier& state = block.mbarriers[barrier];
  if (!state.channel.sleepers.empty() || !state.channel.work.empty()) {
    fault("the mbarrier at offset {} is initialised while in use", barrier - kFirstSharedAddress);
  }
  state = {arrivals, arrivals, 0, 0, {}};
}

void mbarrier_arrive(u32 barrier) {
  count_on_mbarrier(barrier, 1, 0);
  yield();
}

void mbarrier_expect_bytes(u32 barrier, u32 bytes) { count_on_mbarrier(barrier, 0, -i64{bytes}); }

bool mbarrier_test(u32 barrier, u32 parity) { return mbarrier_at(barrier).phase % 2 != parity; }

// A woken thread looks again, so one that two phases pass by is stuck, as on the card.
void mbarrier_wait(u32 barrier, u32 parity) {
  if (parity > 1) fault("mbarrier_wait: parity {} is neither 0 nor 1", parity);
  Mbarrier& state = mbarrier_at(barrier);
  while (state.phase % 2 == parity) {
    running_block().scheduler.sleep(state.channel, {"the mbarrier at offset {} to end phase {}",
                                                    barrier - kFirstSharedAddress, state.phase});
  }
}

}  // namespace sparsetile::model
