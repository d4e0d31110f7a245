#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "device/types.h"

namespace sparsetile::model {

inline constexpr int kLanes = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kMaxThreads = 1024;

/// When asynchronous work takes effect.
enum class Completion : u8 { kAtOnce, kAtRandom, kWhenAwaited };

/// Something that threads sleep on, with the asynchronous work that may wake them.
struct Channel {
  std::vector<int> sleepers;
  std::vector<std::function<void()>> work;
};

/// Why a thread sleeps: a format and its arguments, which only a deadlock's report puts together.
struct Reason {
  const char* format = "";
  u32 first = 0;
  u32 second = 0;

  std::string text() const;
};

/// Runs the threads of one block. The seed draws a policy, and then every choice under it.
/// The actors are the warps, and the engine that completes awaited asynchronous work.
class Scheduler {
 public:
  Scheduler(int threads, u64 seed);

  /// Runs `body` on every thread. Throws DeviceError for a deadlock, or for work left in flight.
  void run(const std::function<void()>& body);

  int thread() const { return current_; }
  void yield();
  void sleep(Channel& channel, const Reason& reason);
  void wake(Channel& channel);

  /// Gives the engine work that belongs to a copy.
  void defer(Channel& channel, std::function<void()> work);
  /// Sleeps until the engine has its turn.
  void await_engine();
  bool copy_completes_now() { return completes_now(copies_); }
  bool product_completes_now() { return completes_now(products_); }

  std::string policy() const;

 private:
  /// Actors take turns at random, or by rank, so that the lowest runs only when no other can.
  enum class Ranking : u8 { kNone, kByWarp, kByWarpgroup };

  u32 draw(std::size_t choices) { return static_cast<u32>(random_() % choices); }
  bool completes_now(Completion completion);
  void rank_actors();
  int pick_actor();
  void run_warp(int warp);
  void enqueue(Channel& channel, std::function<void()> work);
  void complete_work(bool awaited_only);
  std::string describe_deadlock();

  std::mt19937_64 random_;
  int warps_;
  Ranking ranking_;
  u32 turns_between_rankings_;
  bool engine_last_;
  Completion copies_;
  Completion products_;

  /// By warp, then the engine's.
  std::vector<u32> ranks_;
  /// By warp, a bit for each lane that can run.
  std::vector<u32> ready_;
  std::vector<Reason> reasons_;
  std::vector<Channel*> channels_with_work_;
  int current_ = 0;
  /// Where a sleeping thread, when resumed for a deadlock's report, writes its place.
  std::string* report_ = nullptr;
};

}  // namespace sparsetile::model
