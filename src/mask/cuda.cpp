#include "mask/cuda.h"

#include <fmt/format.h>

#include "core/tensor.h"
#include "mask/program.h"

namespace sparsetile::mask {
namespace {

std::string_view type_name(Type type) {
  return type == Type::kFloat ? "float" : type == Type::kInt64 ? "i64" : "i32";
}

/// "op::Add::of(v1, v2)"
std::string call(const Node& node, std::string_view member, char prefix) {
  std::string operands;
  for (const int input : node.inputs()) {
    operands += fmt::format("{}{}{}", operands.empty() ? "" : ", ", prefix, input);
  }
  return fmt::format("op::{}::{}({})", node.operation->name, member, operands);
}

std::string value_of(const Node& node) {
  if (node.source == Node::Source::kOperation) return call(node, "of", 'v');
  if (node.source == Node::Source::kVariable) return std::string(kVariableNames[node.value]);
  const std::string word = node.source == Node::Source::kCapture
                               ? fmt::format("c.word[{}]", node.value)
                               : fmt::format("{:#x}ULL", static_cast<u64>(node.value));
  if (node.type == Type::kFloat) return fmt::format("from_bits(static_cast<u32>({}))", word);
  return fmt::format("static_cast<{}>({})", type_name(node.type), word);
}

std::string statements_for(const Program& program, int root) {
  std::string text;
  const std::vector<bool> needed = needed_for(program, root);
  for (int index = 0; index <= root; ++index) {
    if (!needed[index]) continue;
    const Node& node = program.nodes[index];
    text += fmt::format("    const {} v{} = {};\n", type_name(node.type), index, value_of(node));
  }
  return text + fmt::format("    return v{};\n", root);
}

/// What depends on one position is measured, and intervals carry that through the rest.
std::string bounds_for(const Program& program) {
  std::string text;
  const auto define = [&](int index, const std::string& range) {
    text += fmt::format("    const auto r{} = {};\n", index, range);
  };
  for (const int index : program.head.edge) {
    define(index, fmt::format("point([&] {{\n{}    }}())", statements_for(program, index)));
  }
  for (const Variable axis : {kQuery, kKey}) {
    const std::string_view name = kVariableNames[axis];
    for (const int index : (axis == kQuery ? program.queries : program.keys).edge) {
      define(index, index == axis ? fmt::format("{}_range", name)
                                  : fmt::format("measure({0}_range, [&](i32 {0}) {{\n{1}    }})",
                                                name, statements_for(program, index)));
    }
  }
  for (const int index : program.pairs.nodes)
    define(index, call(program.nodes[index], "over", 'r'));
  return text + fmt::format("    return r{};\n", program.result);
}

}  // namespace

void print_as_cuda(Program& program) {
  program.cuda_body = statements_for(program, program.result);
  if (program.nodes[program.result].type != Type::kFloat) program.cuda_bounds = bounds_for(program);
}

std::string_view cuda_body(const Function* function) {
  return function != nullptr ? function->program().cuda_body : std::string_view();
}

std::string cuda_source(const MaskFunction* mask, const ScoreFunction* score) {
  return fmt::format(
      "#include \"mask/kernels/captures.h\"\n"
      "#include \"mask/kernels/operations.h\"\n"
      "namespace sparsetile::mask {{\n"
      "struct Generated {{\n"
      "  static constexpr bool kHasMask = {}, kHasScore = {};\n"
      "  ST_DEVICE static bool mask(const Tables& t, i32 b, i32 h, i32 q, i32 kv) {{\n"
      "    [[maybe_unused]] const Captures& c = t.mask;\n{}  }}\n"
      "  ST_DEVICE static float score(const Tables& t, float x, i32 b, i32 h, i32 q, i32 kv) {{\n"
      "    [[maybe_unused]] const Captures& c = t.score;\n{}  }}\n"
      "}};\n"
      "}}\n",
      mask != nullptr, score != nullptr, mask != nullptr ? cuda_body(mask) : "    return true;\n",
      score != nullptr ? cuda_body(score) : "    return x;\n");
}

std::string classifier_source(const MaskFunction& mask) {
  return fmt::format(
      "namespace sparsetile::mask {{\n"
      "struct Generated {{\n"
      "  ST_DEVICE static bool allows(const Captures& c, i32 b, i32 h, i32 q, i32 kv) {{\n{}  }}\n"
      "  ST_DEVICE static Integers bounds(const Captures& c, i32 b, i32 h, Integers q_range,\n"
      "                                   Integers kv_range) {{\n{}  }}\n"
      "}};\n"
      "}}\n",
      mask.program().cuda_body, mask.program().cuda_bounds);
}

Captures captures(const Function* function) {
  if (function == nullptr) return {};
  Captures values = function->program().captures;
  i64* word = values.word;
  for (const Tensor& table : function->tables()) {
    *word++ = reinterpret_cast<std::intptr_t>(table.data);
    if (table.rank() == 0) *word++ = 0;
    for (int axis = 0; axis < table.rank(); ++axis) {
      *word++ = table.shape[axis];
      *word++ = table.shape[axis] > 1 ? table.strides[axis] * size_of(table.dtype) : 0;
    }
  }
  return values;
}

}  // namespace sparsetile::mask
