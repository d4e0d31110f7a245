#include "scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "backtrace.h"
#include "fiber.h"
#include "sparsetile/error.h"

namespace sparsetile::model {
namespace {

/// Blocks run one at a time, so they share their stacks.
Fiber& fiber_of(int thread) {
  static std::array<Fiber, kMaxThreads> fibers;
  return fibers[thread];
}

template <class T>
T take(std::vector<T>& items, std::size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

bool is_awaited(const Channel* channel) { return !channel->sleepers.empty(); }

}  // namespace

std::string Reason::text() const { return fmt::format(fmt::runtime(format), first, second); }

Scheduler::Scheduler(int threads, u64 seed)
    : random_(seed),
      warps_(threads / kLanes),
      ranking_(static_cast<Ranking>(draw(3))),
      turns_between_rankings_(64U << (5 * draw(3))),
      engine_last_(draw(2) == 0),
      copies_(static_cast<Completion>(draw(3))),
      products_(static_cast<Completion>(draw(3))),
      ranks_(warps_ + 1),
      ready_(warps_, ~0U),
      reasons_(threads) {}

std::string Scheduler::policy() const {
  constexpr std::array kRankings = {"at random", "by warp rank", "by warpgroup rank"};
  constexpr std::array kCompletions = {"at once", "at random", "when awaited"};
  return fmt::format("turns {}, copies {}, wgmma {}", kRankings[static_cast<int>(ranking_)],
                     kCompletions[static_cast<int>(copies_)],
                     kCompletions[static_cast<int>(products_)]);
}

void Scheduler::run(const std::function<void()>& body) {
  for (int thread = 0; thread < warps_ * kLanes; ++thread) fiber_of(thread).start(body);
  rank_actors();
  for (int actor = pick_actor(); actor >= 0; actor = pick_actor()) {
    if (actor == warps_) {
      complete_work(true);
    } else {
      run_warp(actor);
    }
    if (!channels_with_work_.empty() && copy_completes_now()) complete_work(false);
    if (draw(turns_between_rankings_) == 0) rank_actors();
  }
  for (int thread = 0; thread < warps_ * kLanes; ++thread) {
    if (!fiber_of(thread).finished()) throw DeviceError(describe_deadlock());
  }
  if (!channels_with_work_.empty()) throw DeviceError("the block exits with copies in flight");
}

void Scheduler::yield() { fiber_of(current_).suspend(); }

void Scheduler::sleep(Channel& channel, const Reason& reason) {
  channel.sleepers.push_back(current_);
  reasons_[current_] = reason;
  ready_[current_ / kLanes] &= ~(1U << (current_ % kLanes));
  yield();
  if (report_ != nullptr) {
    *report_ += kernel_backtrace();
    yield();
  }
}

void Scheduler::wake(Channel& channel) {
  for (const int thread : channel.sleepers) ready_[thread / kLanes] |= 1U << (thread % kLanes);
  channel.sleepers.clear();
}

void Scheduler::defer(Channel& channel, std::function<void()> work) {
  if (copy_completes_now()) {
    work();
  } else {
    enqueue(channel, std::move(work));
  }
}

void Scheduler::await_engine() {
  Channel channel;
  enqueue(channel, [&] { wake(channel); });
  sleep(channel, {});
}

bool Scheduler::completes_now(Completion completion) {
  return completion == Completion::kAtOnce || (completion == Completion::kAtRandom && draw(4) == 0);
}

void Scheduler::rank_actors() {
  for (int actor = 0; actor <= warps_; ++actor) {
    const bool follows =
        ranking_ == Ranking::kByWarpgroup && actor % kWarpgroupWarps != 0 && actor < warps_;
    const u32 rank = ranking_ == Ranking::kNone ? 1 : 1 + draw(1000);
    ranks_[actor] = follows ? ranks_[actor - 1] : rank;
  }
  if (engine_last_) ranks_[warps_] = 0;
}

int Scheduler::pick_actor() {
  int best = -1;
  u32 ties = 0;
  for (int actor = 0; actor <= warps_; ++actor) {
    if (best >= 0 && ranks_[actor] < ranks_[best]) continue;
    const bool can_run = actor < warps_ ? ready_[actor] != 0
                                        : std::any_of(channels_with_work_.begin(),
                                                      channels_with_work_.end(), is_awaited);
    if (!can_run) continue;
    ties = best >= 0 && ranks_[actor] == ranks_[best] ? ties + 1 : 1;
    if (draw(ties) == 0) best = actor;
  }
  return best;
}

// A turn starts at a random lane, and ends when a lane yields or all sleep.
void Scheduler::run_warp(int warp) {
  const int first = static_cast<int>(draw(kLanes));
  while (ready_[warp] != 0) {
    const int lane = (first + std::countr_zero(std::rotr(ready_[warp], first))) % kLanes;
    current_ = warp * kLanes + lane;
    Fiber& fiber = fiber_of(current_);
    fiber.resume();
    if (fiber.finished()) ready_[warp] &= ~(1U << lane);
    if ((ready_[warp] >> lane & 1) != 0) return;
  }
}

void Scheduler::enqueue(Channel& channel, std::function<void()> work) {
  if (channel.work.empty()) channels_with_work_.push_back(&channel);
  channel.work.push_back(std::move(work));
}

void Scheduler::complete_work(bool awaited_only) {
  std::size_t index = draw(channels_with_work_.size());
  while (awaited_only && !is_awaited(channels_with_work_[index])) {
    index = (index + 1) % channels_with_work_.size();
  }
  Channel& channel = *channels_with_work_[index];
  const std::function<void()> work = take(channel.work, draw(channel.work.size()));
  if (channel.work.empty()) take(channels_with_work_, index);
  work();
}

std::string Scheduler::describe_deadlock() {
  std::string report = "deadlock";
  report_ = &report;
  for (int warp = 0; warp < warps_; ++warp) {
    std::map<std::string, std::vector<int>> threads_by_reason;
    for (int thread = warp * kLanes; thread < (warp + 1) * kLanes; ++thread) {
      const bool exited = fiber_of(thread).finished();
      threads_by_reason[exited ? "exited" : "waiting for " + reasons_[thread].text()].push_back(
          thread);
    }
    for (const auto& [reason, threads] : threads_by_reason) {
      report += fmt::format("\n  warp {}, {} of 32 lanes: {}", warp, threads.size(), reason);
      current_ = threads[0];
      if (!fiber_of(current_).finished()) fiber_of(current_).resume();
    }
  }
  return report;
}

}  // namespace sparsetile::model
