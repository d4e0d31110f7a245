#pragma once

// A function as the back ends take it: typed nodes in an order that puts operands first.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "mask/kernels/captures.h"
#include "mask/kernels/range.h"
#include "sparsetile/tensor.h"

namespace sparsetile::mask {

inline constexpr int kMaxSteps = 2048;

/// How a value is held. A bool is an int32 of 0 or 1, and so is any integer that surely fits.
enum class Type : std::uint8_t { kInt32, kInt64, kFloat };

enum Variable : std::uint8_t { kScore, kBatch, kHead, kQuery, kKey, kVariables };
inline constexpr std::array<std::string_view, kVariables> kVariableNames{"x", "b", "h", "q", "kv"};

/// The range of a node: the member that its type names.
struct Bounds {
  Integers integers{};
  Reals reals{};
};

inline Bounds to_bounds(Integers range) { return {.integers = range}; }
inline Bounds to_bounds(Reals range) { return {.reals = range}; }

/// An operation of kernels/operations.h, at the types of its operands.
struct Operation {
  std::string_view name;
  int arity;
  Type result;
  /// `lanes` is a multiple of kLaneMultiple.
  void (*run)(void* result, const void* const* operands, int lanes);
  Bounds (*over)(const Bounds* operands);
};

inline constexpr int kLaneMultiple = 8;

struct Node {
  enum class Source : std::uint8_t { kVariable, kCapture, kLiteral, kOperation };

  Source source = Source::kOperation;
  Type type = Type::kInt32;
  /// A bit for each Variable that the value depends on.
  std::uint8_t variables = 0;
  /// The Variable, the capture's word, or the literal's bits.
  std::int64_t value = 0;
  const Operation* operation = nullptr;
  std::array<int, 3> operands{};
  /// Holds for all arguments and tables.
  Bounds bounds{};

  bool reads(Variable variable) const { return (variables >> variable & 1) != 0; }
  std::span<const int> inputs() const {
    return std::span(operands).first(operation != nullptr ? operation->arity : 0);
  }
};

/// The nodes that vary with the same arguments.
struct Stage {
  std::vector<int> nodes;
  /// Those that the stage of pairs takes, or that are the result.
  std::vector<int> edge;
};

struct Program {
  /// The text that it was made from.
  std::string steps;
  /// The first are the Variables.
  std::vector<Node> nodes;
  int result = 0;
  /// The function's numbers. Each table, in order, leaves room before them for its address and for
  /// each dimension's extent and stride in bytes.
  Captures captures{};

  Stage head;  // varies with nothing, or with b and h
  Stage queries;
  Stage keys;
  Stage pairs;  // varies with both positions, or with the score

  /// The statements of the function in CUDA, and those of its range over a block.
  std::string cuda_body;
  std::string cuda_bounds;

  bool reads(Variable variable) const { return nodes[result].reads(variable); }
};

/// For each node, whether it is `root` or something that `root` is computed from.
std::vector<bool> needed_for(const Program& program, int root);

/// Only the types and ranks of `tables` count. Throws InvalidArgument for steps that make no sense.
std::shared_ptr<const Program> program_for(bool is_score, std::string_view steps,
                                           std::span<const Tensor> tables);

}  // namespace sparsetile::mask
