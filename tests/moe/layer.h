#pragma once

// A whole mixture-of-experts layer, seeded so that each rank knows every rank's inputs, and can
// check its own results against one process's.

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "sparsetile/moe.h"
#include "support/array.h"

namespace sparsetile::test {

enum class TokenForm : std::uint8_t { kPlain, kFp8, kQuantised };

struct Layer {
  /// By rank.
  std::vector<std::int64_t> tokens;
  std::uint64_t seed = 0;
  TokenForm form = TokenForm::kPlain;
  /// An entry's expert, given a random one. By default some are absent, and some repeat.
  std::function<std::int64_t(std::int64_t random)> choose{};
  /// Whether arrays get random strides and types, rather than the usual ones.
  bool odd_arrays = false;
  /// Whether experts return their rows, so that no host comes between dispatch and combine.
  bool identity = false;
};

/// One rank's part in one pass through a layer.
class LayerPass {
 public:
  /// Has put its inputs on the rank's device when it returns.
  LayerPass(moe::Rank& rank, Layer layer, void* stream = nullptr);

  /// Gives the same arrays the inputs of another seed, and poisons the results.
  void reseed(std::uint64_t seed);

  void dispatch() { rank_.dispatch(tokens, got, context_); }
  void combine() { rank_.combine(expert_rows, got.routes, out, context_); }
  /// Checks each row, scale and tag that came, and that no other was written.
  testing::AssertionResult got_its_rows();
  /// On the host, from the rows that `got_its_rows` saw.
  void run_experts();
  /// Checks the sums against float64, and bit for bit against the three roundings of the contract.
  testing::AssertionResult got_its_sums();
  bool sums_are_nan();

  /// All of the above, in order, with the rank's `check` after each call.
  testing::AssertionResult run();

  /// What one crossing for each token and node comes to. Leaves the wire bytes 0.
  moe::Traffic expected_traffic() const;

  // The calls' arguments.
  moe::Tokens tokens;
  moe::Dispatched got;
  Tensor expert_rows;
  Tensor out;

 private:
  struct Choice {
    std::int64_t expert;
    float weight;
  };
  /// A token as its experts get it: `numbers[i] * scales[i / 128]`, or without scales.
  struct Arrival {
    std::vector<float> numbers;
    std::vector<float> scales;
  };

  Random random_for(int source, std::int64_t token, int purpose) const;
  std::vector<Choice> choices(int source, std::int64_t token) const;
  std::vector<float> input(int source, std::int64_t token) const;
  Arrival arrival(int source, std::int64_t token) const;
  std::int64_t tag(int source, std::int64_t token, std::int64_t word) const;
  /// -1 for an absent expert.
  int rank_of(std::int64_t expert) const;
  std::vector<double> expert_output(std::int64_t expert, const Arrival& token) const;
  std::vector<float> rounded_sums(std::int64_t token) const;
  Arrival arrived(std::int64_t row) const;

  moe::Rank& rank_;
  const moe::GroupOptions options_;
  Layer layer_;
  const Context context_;
  Array x_, x_scales_, x_tags_, ids_, weights_;
  Array rows_, scales_, tags_, starts_, ends_, routes_, expert_rows_, out_;
};

/// Runs `body` for each rank on a thread of its own. An exception fails the test.
void on_each_rank(std::vector<moe::Rank>& ranks, const std::function<void(moe::Rank&)>& body);

}  // namespace sparsetile::test
