// The C++ builder: operators record a graph of terms, which becomes a function's steps.

#include "sparsetile/expression.h"

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "mask/program.h"
#include "mask/steps.h"

namespace sparsetile {
namespace mask {

struct Term {
  /// The step without its operands, or its table's place.
  std::string text;
  std::vector<Expression> operands;
  std::shared_ptr<const Tensor> table;
  int depth = 1;

  static const Term& of(const Expression& expression) { return *expression.term_; }

  static Expression make(std::string_view text, std::span<const Expression> operands = {},
                         std::shared_ptr<const Tensor> table = {}) {
    Term term{std::string(text), {operands.begin(), operands.end()}, std::move(table)};
    for (const Expression& operand : operands) {
      term.depth = std::max(term.depth, of(operand).depth + 1);
    }
    if (term.depth > kMaxSteps) {  // Writing and destroying terms both recurse.
      fail<Unsupported>(kRecording, "the function has over {} steps; look values up in a table",
                        kMaxSteps);
    }
    return Expression(std::make_shared<const Term>(std::move(term)));
  }
};

namespace {

Expression variable(Variable which) { return Term::make(kVariableNames[which]); }

struct Writer {
  std::string steps;
  std::vector<Tensor> tables;
  std::map<const Term*, std::size_t> step_places;
  std::map<const Tensor*, std::size_t> table_places;

  std::size_t write(const Term& term) {
    if (const auto found = step_places.find(&term); found != step_places.end())
      return found->second;
    std::string text = term.text;
    if (term.table) {
      const auto [place, is_new] = table_places.try_emplace(term.table.get(), tables.size());
      if (is_new) tables.push_back(*term.table);
      text += fmt::format(" {}", place->second);
    }
    for (const Expression& operand : term.operands) {
      text += fmt::format(" {}", write(Term::of(operand)));
    }
    steps += steps.empty() ? text : ";" + text;
    return step_places.emplace(&term, step_places.size()).first->second;
  }
};

template <class Body>
const Body& callable(const Body& body) {
  if (!body) fail(kRecording, "the function is empty, expected something to call");
  return body;
}

/// Records the steps of `function` again, on these arguments.
Expression record(const Function& function,
                  const std::map<std::string_view, Expression>& arguments) {
  const std::vector<Table> lookups(function.tables().begin(), function.tables().end());
  std::vector<Expression> values;
  for (const Step& step : parse_steps(function.program().steps)) {
    std::vector<Expression> in;
    in.reserve(step.operands.size());
    for (const int operand : step.operands) in.push_back(values[operand]);
    if (step.name == "table") {
      values.push_back(lookups[step.value].at(in));
    } else if (const auto found = arguments.find(step.name); found != arguments.end()) {
      values.push_back(found->second);
    } else {
      values.push_back(Term::make(in.empty() ? step.text : step.name, in));
    }
  }
  return values.back();
}

}  // namespace
}  // namespace mask

using mask::Term;
using mask::variable;

Expression Expression::boolean(bool value) { return Term::make(value ? "true" : "false"); }
Expression Expression::integer(std::int64_t value) {
  return Term::make(fmt::format("integer {}", value));
}
Expression Expression::floating(double value) { return Term::make(fmt::format("real {}", value)); }

Expression Expression::step(std::string_view name, std::initializer_list<Expression> operands) {
  mask::check_operation(name, operands.size());
  return Term::make(name, operands);
}

Expression Table::at(std::span<const Expression> indices) const {
  return Term::make("table", indices, tensor_);
}

Function::Function(Role role, std::string_view steps, std::span<const Tensor> tables)
    : program_(mask::program_for(role == Role::kScore, steps, tables)),
      tables_(tables.begin(), tables.end()) {}

Function::Function(Role role, const Expression& result) {
  mask::Writer writer;
  writer.write(Term::of(result));
  program_ = mask::program_for(role == Role::kScore, writer.steps, writer.tables);
  tables_ = std::move(writer.tables);
}

MaskFunction::MaskFunction(const Body& body)
    : Function(Role::kMask, mask::callable(body)(variable(mask::kBatch), variable(mask::kHead),
                                                 variable(mask::kQuery), variable(mask::kKey))) {}

ScoreFunction::ScoreFunction(const Body& body)
    : Function(Role::kScore, mask::callable(body)(variable(mask::kScore), variable(mask::kBatch),
                                                  variable(mask::kHead), variable(mask::kQuery),
                                                  variable(mask::kKey))) {}

Expression MaskFunction::operator()(const Expression& b, const Expression& h, const Expression& q,
                                    const Expression& kv) const {
  return to_bool(mask::record(*this, {{"b", b}, {"h", h}, {"q", q}, {"kv", kv}}));
}

Expression ScoreFunction::operator()(const Expression& x, const Expression& b, const Expression& h,
                                     const Expression& q, const Expression& kv) const {
  return to_float(mask::record(*this, {{"x", x}, {"b", b}, {"h", h}, {"q", q}, {"kv", kv}}));
}

MaskFunction operator&(const MaskFunction& first, const MaskFunction& second) {
  return MaskFunction([&](const auto&... in) { return first(in...) & second(in...); });
}

MaskFunction operator|(const MaskFunction& first, const MaskFunction& second) {
  return MaskFunction([&](const auto&... in) { return first(in...) | second(in...); });
}

}  // namespace sparsetile
