// Python's rules for types and arithmetic, in terms of the operations that the back ends have.

#include "mask/lower.h"

#include <algorithm>
#include <bit>
#include <map>

#include "core/errors.h"
#include "core/tensor.h"
#include "mask/catalogue.h"
#include "mask/kernels/operations.h"
#include "mask/steps.h"

namespace sparsetile::mask {
namespace {

using Source = Node::Source;

/// Powers with a whole exponent up to this become products, which are exact.
constexpr i64 kMaxUnrolledPower = 64;

constexpr std::array<Integers, kVariables> kVariableRanges{
    {{},
     {0, kMaxBatch},
     {0, kMaxHeads},
     {-kMaxLength, 2 * kMaxLength + kOverhang},
     {0, kMaxLength + kOverhang}}};

struct Value {
  int node = 0;
  bool is_bool = false;
};

std::string_view load_for(DType dtype) {
  static const std::map<DType, std::string_view> kLoads{
      {DType::kBool, "LoadUInt8"},        {DType::kUInt8, "LoadUInt8"},
      {DType::kInt8, "LoadInt8"},         {DType::kInt16, "LoadInt16"},
      {DType::kInt32, "LoadInt32"},       {DType::kInt64, "LoadInt64"},
      {DType::kBFloat16, "LoadBFloat16"}, {DType::kFloat16, "LoadFloat16"},
      {DType::kFloat32, "LoadFloat32"},   {DType::kFloat64, "LoadFloat64"}};
  const auto found = kLoads.find(dtype);
  if (found == kLoads.end()) {
    fail(kRecording, "a table is {}, expected bools, integers or floats of 16 bits or more",
         to_string(dtype));
  }
  return found->second;
}

/// An address, then an extent and a stride for each dimension, or a zero if there is none.
constexpr int table_words(int rank) { return 1 + std::max(2 * rank, 1); }

class Lowering {
 public:
  Lowering(bool is_score, std::span<const Tensor> tables) : is_score_(is_score), tables_(tables) {
    for (const Tensor& table : tables) {
      table_words_.push_back(words_);
      words_ += table_words(table.rank());
      if (words_ > kCaptureWords) {
        fail<Unsupported>(kRecording,
                          "the function reads {} tables, expected at most 21 of one "
                          "dimension, 12 of two or 9 of three; stack some of them",
                          tables.size());
      }
    }
    for (int variable = 0; variable < kVariables; ++variable) {
      add({.source = Source::kVariable,
           .type = variable == kScore ? Type::kFloat : Type::kInt32,
           .variables = static_cast<std::uint8_t>(1 << variable),
           .value = variable,
           .bounds = {kVariableRanges[variable], any_real()}});
    }
  }

  Program run(std::string_view steps) {
    std::vector<Value> values;
    for (const Step& step : parse_steps(steps)) {
      std::vector<Value> in;
      in.reserve(step.operands.size());
      for (const int operand : step.operands) in.push_back(values[operand]);
      values.push_back(lower_step(step, in));
    }
    if (!is_score_ && is_float(values.back().node)) {
      fail(kRecording,
           "the mask function gives a float, expected a bool: end it with a comparison");
    }
    program_.steps = steps;
    program_.result = is_score_ ? to_float(values.back().node) : to_bool(values.back()).node;
    sort_into_stages();
    return std::move(program_);
  }

 private:
  // Nodes. References to them do not survive `add`.

  const Node& at(int node) const { return program_.nodes[node]; }
  bool is_float(int node) const { return at(node).type == Type::kFloat; }
  bool is_number(int node) const { return at(node).source == Source::kLiteral; }

  int add(const Node& node, bool capturable = false) {
    program_.nodes.push_back(node);
    capturable_.push_back(capturable);
    return static_cast<int>(program_.nodes.size()) - 1;
  }

  int integer(i64 value, bool capturable = false) {
    const Type type = op::fits_32(point(value)) ? Type::kInt32 : Type::kInt64;
    return add({.source = Source::kLiteral, .type = type, .value = value, .bounds = {point(value)}},
               capturable);
  }

  int real(float value, bool capturable = false) {
    return add({.source = Source::kLiteral,
                .type = Type::kFloat,
                .value = std::bit_cast<u32>(value),
                .bounds = {.reals = point(value)}},
               capturable);
  }

  int capture(int word, Type type, Integers range) {
    return add({.source = Source::kCapture, .type = type, .value = word, .bounds = {range}});
  }

  /// A number that the compiler should see, as the code for it is much faster.
  int fixed(int node) { return is_number(node) ? add(Node(at(node))) : node; }

  Node describe(std::string_view name, const std::vector<int>& operands) const {
    Node node;
    std::array<Type, 3> types{};
    std::array<Bounds, 3> bounds{};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      node.operands[i] = operands[i];
      node.variables |= at(operands[i]).variables;
      types[i] = at(operands[i]).type;
      bounds[i] = at(operands[i]).bounds;
    }
    node.operation = &find_operation(name, std::span(types).first(operands.size()));
    node.type = node.operation->result;
    node.bounds = node.operation->over(bounds.data());
    return node;
  }

  int emit(std::string_view name, const std::vector<int>& operands) {
    const int node = add(describe(name, operands));
    const bool narrow = at(node).type == Type::kInt64 && op::fits_32(at(node).bounds.integers);
    return narrow ? add(describe("Narrow", {node})) : node;
  }

  // Conversions.

  int to_float(int node) {
    if (is_float(node)) return node;
    if (is_number(node)) return real(static_cast<float>(at(node).value), capturable_[node]);
    return emit("ToFloat", {node});
  }

  int to_int64(int node) {
    if (at(node).type == Type::kInt64) return node;
    const bool is_place = at(node).operation != nullptr && at(node).operation->name == "Place";
    return add(describe(is_place ? "WidenUnsigned" : "Widen", {node}));
  }

  Value negation(int truth) { return {emit("Xor", {truth, integer(1)}), true}; }

  Value to_bool(Value value) {
    return value.is_bool ? value : negation(arithmetic("Equal", {value.node, integer(0)}));
  }

  /// Brings the operands from `first` on to one type: the narrowest that also holds the result.
  int arithmetic(std::string_view name, std::vector<int> operands, std::size_t first = 0) {
    const std::span<int> numbers = std::span(operands).subspan(first);
    const auto any_is = [&](Type type) {
      return std::ranges::any_of(numbers, [&](int node) { return at(node).type == type; });
    };
    if (any_is(Type::kFloat)) {
      for (int& node : numbers) node = to_float(node);
    } else if (any_is(Type::kInt64) || !op::fits_32(describe(name, operands).bounds.integers)) {
      for (int& node : numbers) node = to_int64(node);
    }
    return emit(name, operands);
  }

  void expect_integers(const Step& step, std::span<const Value> in) const {
    if (std::ranges::any_of(in, [&](Value value) { return is_float(value.node); })) {
      fail(kRecording, "{} is given a float, expected integers or bools: convert it, or use //",
           step.name == "table" ? "a look-up" : step.name);
    }
  }

  // Steps.

  Value lower_step(const Step& step, const std::vector<Value>& in) {
    if (step.name == "table") return look_up(step, in);
    if (in.empty()) return leaf(step);
    if (in.size() == 1) return unary(step, in[0]);
    if (in.size() == 2) return binary(step, in);
    return {arithmetic("Where", {to_bool(in[0]).node, in[1].node, in[2].node}, 1),
            in[1].is_bool && in[2].is_bool};
  }

  Value leaf(const Step& step) {
    if (step.name == "integer") return {integer(step.value, true)};
    if (step.name == "real") return {real(from_bits(static_cast<u32>(step.value)), true)};
    if (step.name == "true" || step.name == "false") return {integer(step.name == "true"), true};
    if (step.name == "x" && !is_score_) {
      fail(kRecording, "the mask function reads the score, expected only b, h, q and kv");
    }
    return {
        static_cast<int>(std::ranges::find(kVariableNames, step.name) - kVariableNames.begin())};
  }

  int negative(int a) {
    return is_float(a) ? emit("Multiply", {a, real(-1)}) : arithmetic("Subtract", {integer(0), a});
  }

  Value unary(const Step& step, Value value) {
    static const std::map<std::string_view, std::string_view> kOfFloats{
        {"sqrt", "Sqrt"}, {"exp2", "Exp2"}, {"log2", "Log2"},
        {"tanh", "Tanh"}, {"sin", "Sin"},   {"cos", "Cos"}};
    const std::string_view name = step.name;
    const int a = value.node;
    if (name == "bool") return to_bool(value);
    if (name == "int") return {is_float(a) ? emit("Truncate", {a}) : a};
    if (name == "float") return {to_float(a)};
    if (name == "neg") return {negative(a)};
    if (name == "abs") return {arithmetic("Abs", {a})};
    if (name == "floor") return {is_float(a) ? emit("Floor", {a}) : a};
    if (name == "ceil") return {is_float(a) ? negative(emit("Floor", {negative(a)})) : a};
    if (name == "exp") return {emit("Exp2", {emit("Multiply", {to_float(a), real(kLog2E)})})};
    if (name == "log") return {emit("Multiply", {emit("Log2", {to_float(a)}), real(1 / kLog2E)})};
    if (name != "invert") return {emit(kOfFloats.at(name), {to_float(a)})};
    expect_integers(step, {&value, 1});
    return value.is_bool ? negation(a) : Value{arithmetic("Subtract", {integer(-1), a})};
  }

  Value binary(const Step& step, const std::vector<Value>& in) {
    const std::string_view name = step.name;
    const int a = in[0].node;
    const int b = in[1].node;
    const bool bools = in[0].is_bool && in[1].is_bool;
    const bool scores =
        (at(a).reads(kScore) || at(b).reads(kScore)) && (is_float(a) || is_float(b));
    if (name == "add") return {arithmetic(scores ? "LooseAdd" : "Add", {a, b})};
    if (name == "sub" && scores) return {arithmetic("LooseAdd", {a, negative(to_float(b))})};
    if (name == "sub") return {arithmetic("Subtract", {a, b})};
    if (name == "mul") return {arithmetic("Multiply", {a, b})};
    if (name == "truediv") return {divide(to_float(a), to_float(b))};
    if (name == "floordiv") return {floor_divide(a, b)};
    if (name == "mod") return {arithmetic("Modulo", {a, fixed(b)})};
    if (name == "pow") return {raise(a, fixed(b))};
    if (name == "minimum") return {arithmetic("Minimum", {a, b}), bools};
    if (name == "maximum") return {arithmetic("Maximum", {a, b}), bools};
    if (name == "eq") return {arithmetic("Equal", {a, b}), true};
    if (name == "ne") return negation(arithmetic("Equal", {a, b}));
    if (name == "lt") return {arithmetic("Less", {a, b}), true};
    if (name == "gt") return {arithmetic("Less", {b, a}), true};
    if (name == "le") return {arithmetic("LessEqual", {a, b}), true};
    if (name == "ge") return {arithmetic("LessEqual", {b, a}), true};
    expect_integers(step, in);
    if (name == "lshift") return {arithmetic("ShiftLeft", {a, fixed(b)})};
    if (name == "rshift") return {arithmetic("ShiftRight", {a, fixed(b)})};
    return {arithmetic(name == "and" ? "And" : name == "or" ? "Or" : "Xor", {a, b}), bools};
  }

  /// The score is not exact anyway, so one reciprocal may serve many pairs.
  int divide(int a, int b) {
    if (!at(a).reads(kScore) || at(b).reads(kScore)) return emit("Divide", {a, b});
    return emit("Multiply", {a, emit("Divide", {real(1), b})});
  }

  int floor_divide(int a, int b) {
    const i64 divisor = is_number(b) && !is_float(a) && !is_float(b) ? at(b).value : 0;
    if (divisor > 0 && std::has_single_bit(static_cast<u64>(divisor))) {
      return arithmetic("ShiftRight", {a, integer(std::countr_zero(static_cast<u64>(divisor)))});
    }
    return arithmetic("FloorDivide", {a, fixed(b)});
  }

  int repeated_product(int base, i64 count) {
    if (count <= 1) return count == 1 ? base : (is_float(base) ? real(1) : integer(1));
    const int half = repeated_product(base, count / 2);
    const int square = arithmetic("Multiply", {half, half});
    return count % 2 == 0 ? square : arithmetic("Multiply", {square, base});
  }

  /// An integer only if the exponent cannot be negative, since Python would give a float.
  int raise(int base, int exponent) {
    const bool whole =
        !is_float(base) && !is_float(exponent) && at(exponent).bounds.integers.low >= 0;
    if (!whole) base = to_float(base);
    if (is_number(exponent)) {
      const float number = from_bits(static_cast<u32>(at(to_float(exponent)).value));
      const i64 count = op::Truncate::of(op::Abs::of(number));
      if (number == 0.5F) return emit("Sqrt", {base});
      if (count <= kMaxUnrolledPower && op::Floor::of(number) == number) {
        const int product = repeated_product(base, count);
        return number < 0 ? emit("Divide", {real(1), product}) : product;
      }
    }
    return whole ? emit("Power", {to_int64(base), to_int64(exponent)})
                 : emit("Power", {base, to_float(exponent)});
  }

  Value look_up(const Step& step, const std::vector<Value>& indices) {
    if (step.value < 0 || step.value >= std::ssize(tables_)) {
      fail(kRecording, "a step reads table {}, expected one of {}", step.value, tables_.size());
    }
    const Tensor& table = tables_[step.value];
    if (std::ssize(indices) != table.rank()) {
      fail(kRecording, "a table of shape {} is given {} indices, expected one for each dimension",
           to_string(table.shape), indices.size());
    }
    expect_integers(step, indices);
    int word = table_words_[step.value];
    int address = capture(word++, Type::kInt64, any_integer());
    if (indices.empty()) {
      // NVRTC 13.0 never finishes a load from a bare parameter, so a zero is added as it runs.
      address = emit("Add", {address, capture(word, Type::kInt64, any_integer())});
    }
    for (const Value& index : indices) {
      const int extent = capture(word++, Type::kInt32, {1, kLargest32});
      const int stride = capture(word++, Type::kInt64, any_integer());
      const int place = arithmetic("Place", {index.node, extent});
      address = emit("Add", {address, arithmetic("Multiply", {place, stride})});
    }
    const Value loaded{emit(load_for(table.dtype), {address})};
    return table.dtype == DType::kBool ? to_bool(loaded) : loaded;
  }

  // Stages.

  Stage& stage_of(const Node& node) {
    if (node.reads(kScore) || (node.reads(kQuery) && node.reads(kKey))) return program_.pairs;
    if (node.reads(kQuery)) return program_.queries;
    return node.reads(kKey) ? program_.keys : program_.head;
  }

  /// Leaves out what the result does not need, and moves numbers to the captures while they fit.
  void sort_into_stages() {
    const std::vector<bool> needed = needed_for(program_, program_.result);
    std::vector<bool> on_edge(needed.size());
    on_edge[program_.result] = true;
    for (int index = 0; index < std::ssize(needed); ++index) {
      if (!needed[index] || &stage_of(at(index)) != &program_.pairs) continue;
      for (const int input : at(index).inputs()) on_edge[input] = true;
    }
    for (int index = 0; index < std::ssize(needed); ++index) {
      if (!needed[index]) continue;
      Node& node = program_.nodes[index];
      if (capturable_[index] && words_ < kCaptureWords) {
        program_.captures.word[words_] = node.value;
        node.source = Source::kCapture;
        node.value = words_++;
      }
      stage_of(node).nodes.push_back(index);
      if (on_edge[index]) stage_of(node).edge.push_back(index);
    }
  }

  bool is_score_;
  std::span<const Tensor> tables_;
  std::vector<int> table_words_;
  int words_ = 0;
  Program program_;
  std::vector<bool> capturable_;
};

}  // namespace

Program lower(bool is_score, std::string_view steps, std::span<const Tensor> tables) {
  return Lowering(is_score, tables).run(steps);
}

}  // namespace sparsetile::mask
