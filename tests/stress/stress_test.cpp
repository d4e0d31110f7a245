// Random calls of every operation on a card, from several threads at once, against the CPU.

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "gpu/timing.h"
#include "sparsetile/runtime.h"
#include "stress/calls.h"
#include "support/backend.h"
#include "support/stream.h"

namespace sparsetile::test::stress {
namespace {

constexpr int kMostFailures = 10;

struct Operation {
  const char* name;
  Verdict (*attempt)(std::uint64_t seed);
};

/// Call `n` is of operation `n` modulo their count.
constexpr std::array<Operation, 14> kOperations{{
    {"sparse_mla", try_sparse_mla},
    {"sparse_mla over pages", try_paged_mla},
    {"dense_mla", try_dense_mla},
    {"attention", try_attention},
    {"attention over pages", try_paged_attention},
    {"block_mask", try_block_mask},
    {"KVCache", try_kv_cache},
    {"write_pages, read_pages", try_pages},
    {"merge_states", try_merge_states},
    {"index_scores, select_tokens", try_indexer},
    {"top_k", try_top_k},
    {"Rope", try_rope},
    {"reduce_rows", try_reduce_rows},
    {"dispatch, combine", try_moe_layer},
}};

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

class Stress : public BackendTest {
 protected:
  void work() {
    const gpu::Stream stream(0);
    thread_stream = stream.handle();
    omp_set_num_threads(1);  // The other cores have calls of their own.
    for (std::uint64_t i = next_++; i < calls_ && failures_ < kMostFailures; i = next_++) {
      make_call(first_ + i);
    }
  }

  void print_tallies() const {
    for (std::size_t i = 0; i < kOperations.size(); ++i) {
      fmt::print("{:<28} {:>6} calls {:>7.1f} thread-seconds\n", kOperations[i].name,
                 tallies_[i].calls.load(), tallies_[i].seconds.load());
    }
  }

 private:
  struct Tally {
    std::atomic<int> calls;
    std::atomic<double> seconds;
  };

  void make_call(std::uint64_t number) {
    const std::size_t kind = number % kOperations.size();
    SCOPED_TRACE(fmt::format("{}; to repeat: SPARSETILE_STRESS_SEED={} SPARSETILE_STRESS_CALLS=1",
                             kOperations[kind].name, number));
    const auto start = std::chrono::steady_clock::now();
    Verdict verdict = testing::AssertionFailure();
    try {
      verdict = kOperations[kind].attempt(Random(number).bits());
    } catch (const std::exception& error) {
      verdict << "threw: " << error.what();
    }
    EXPECT_TRUE(verdict);
    failures_ += verdict ? 0 : 1;
    ++tallies_[kind].calls;
    tallies_[kind].seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  const std::uint64_t first_ = setting("SPARSETILE_STRESS_SEED", 0);
  const std::uint64_t calls_ = setting("SPARSETILE_STRESS_CALLS", 10'000);
  std::atomic<std::uint64_t> next_ = 0;
  std::atomic<int> failures_ = 0;
  std::array<Tally, kOperations.size()> tallies_{};
};

TEST_P(Stress, EveryOperationAgreesWithTheCpu) {
  set_threads(1);
  std::vector<std::jthread> threads(std::max<std::uint64_t>(
      1, setting("SPARSETILE_STRESS_THREADS",
                 std::clamp(std::thread::hardware_concurrency(), 4U, 16U))));
  for (std::jthread& thread : threads) thread = std::jthread([this] { work(); });
  threads.clear();
  print_tallies();
}

SPARSETILE_TEST_ON(Stress, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test::stress
