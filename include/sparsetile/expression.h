#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "sparsetile/export.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

namespace mask {
struct Term;
struct Program;
}  // namespace mask

/// A value within a mask or score function: a bool, a 64-bit integer or a float32. Operators
/// record what they are asked, and mean what they do in Python: `/` is true division, and `%` takes
/// the divisor's sign. `&&` and `||` are `&` and `|` on truth values.
class SPARSETILE_API Expression {
 public:
  // Numbers stand for themselves.
  template <std::integral T>
  Expression(T value)
      : Expression(std::same_as<T, bool> ? boolean(value)
                                         : integer(static_cast<std::int64_t>(value))) {}
  template <std::floating_point T>
  Expression(T value) : Expression(floating(static_cast<double>(value))) {}

  /// One of the steps that docs/masks.md lists, by name.
  static Expression step(std::string_view name, std::initializer_list<Expression> operands);

 private:
  friend struct mask::Term;

  explicit Expression(std::shared_ptr<const mask::Term> term) : term_(std::move(term)) {}
  static Expression boolean(bool value);
  static Expression integer(std::int64_t value);
  static Expression floating(double value);

  std::shared_ptr<const mask::Term> term_;
};

#define SPARSETILE_UNARY(function, name) \
  inline Expression function(const Expression& a) { return Expression::step(name, {a}); }
#define SPARSETILE_BINARY(function, name)                                \
  inline Expression function(const Expression& a, const Expression& b) { \
    return Expression::step(name, {a, b});                               \
  }

SPARSETILE_UNARY(operator-, "neg")
SPARSETILE_UNARY(operator~, "invert")
SPARSETILE_UNARY(to_bool, "bool")
SPARSETILE_UNARY(to_integer, "int")
SPARSETILE_UNARY(to_float, "float")
SPARSETILE_BINARY(operator+, "add")
SPARSETILE_BINARY(operator-, "sub")
SPARSETILE_BINARY(operator*, "mul")
SPARSETILE_BINARY(operator/, "truediv")
SPARSETILE_BINARY(operator%, "mod")
SPARSETILE_BINARY(operator<<, "lshift")
SPARSETILE_BINARY(operator>>, "rshift")
SPARSETILE_BINARY(operator&, "and")
SPARSETILE_BINARY(operator|, "or")
SPARSETILE_BINARY(operator^, "xor")
SPARSETILE_BINARY(operator==, "eq")
SPARSETILE_BINARY(operator!=, "ne")
SPARSETILE_BINARY(operator<, "lt")
SPARSETILE_BINARY(operator<=, "le")
SPARSETILE_BINARY(operator>, "gt")
SPARSETILE_BINARY(operator>=, "ge")

// These stand apart, so that they hide no function of <cmath>.
namespace math {
SPARSETILE_UNARY(abs, "abs")
SPARSETILE_UNARY(floor, "floor")
SPARSETILE_UNARY(ceil, "ceil")
SPARSETILE_UNARY(sqrt, "sqrt")
SPARSETILE_UNARY(exp, "exp")
SPARSETILE_UNARY(exp2, "exp2")
SPARSETILE_UNARY(log, "log")
SPARSETILE_UNARY(log2, "log2")
SPARSETILE_UNARY(tanh, "tanh")
SPARSETILE_UNARY(sin, "sin")
SPARSETILE_UNARY(cos, "cos")
SPARSETILE_BINARY(floor_divide, "floordiv")
SPARSETILE_BINARY(pow, "pow")
SPARSETILE_BINARY(minimum, "minimum")
SPARSETILE_BINARY(maximum, "maximum")

inline Expression where(const Expression& condition, const Expression& a, const Expression& b) {
  return Expression::step("where", {condition, a, b});
}
}  // namespace math

#undef SPARSETILE_UNARY
#undef SPARSETILE_BINARY

inline Expression operator!(const Expression& a) { return ~to_bool(a); }
inline Expression operator&&(const Expression& a, const Expression& b) {
  return to_bool(a) & to_bool(b);
}
inline Expression operator||(const Expression& a, const Expression& b) {
  return to_bool(a) | to_bool(b);
}

/// An array that a function reads when it runs. A negative index counts from the end, and one that
/// still lies outside is clamped.
class SPARSETILE_API Table {
 public:
  explicit Table(const Tensor& tensor) : tensor_(std::make_shared<const Tensor>(tensor)) {}

  /// Takes an integer for each dimension.
  Expression at(std::span<const Expression> indices) const;
  template <class... Indices>
  Expression operator()(const Indices&... indices) const {
    return at(std::vector<Expression>{Expression(indices)...});
  }
  Expression operator[](const Expression& index) const { return at({&index, 1}); }

 private:
  std::shared_ptr<const Tensor> tensor_;
};

/// A recorded function with the tables that it reads, which must outlive its calls.
class SPARSETILE_API Function {
 public:
  const mask::Program& program() const { return *program_; }
  std::span<const Tensor> tables() const { return tables_; }

 protected:
  enum class Role : std::uint8_t { kMask, kScore };

  Function(Role role, std::string_view steps, std::span<const Tensor> tables);
  Function(Role role, const Expression& result);

 private:
  std::shared_ptr<const mask::Program> program_;
  std::vector<Tensor> tables_;
};

/// Whether the query at position `q` of sequence `b` sees the key at `kv`, in query head `h`.
class SPARSETILE_API MaskFunction : public Function {
 public:
  using Body = std::function<Expression(const Expression& b, const Expression& h,
                                        const Expression& q, const Expression& kv)>;

  /// Calls `body` once.
  explicit MaskFunction(const Body& body);

  /// From steps as text, for tracers in other languages. Each step is a name and its operands,
  /// which are the numbers of earlier steps, and the last is the result:
  ///
  ///   "q;kv;table 0 0;table 0 1;eq 2 3;sub 0 1;integer 512;lt 5 6;and 4 7"
  ///
  /// The steps without operands are `x`, `b`, `h`, `q`, `kv`, `true`, `false`, `integer N` and
  /// `real X`. `table T ...` reads `tables[T]`. Text that was seen before is not parsed again.
  MaskFunction(std::string_view steps, std::span<const Tensor> tables)
      : Function(Role::kMask, steps, tables) {}

  /// Records this function within another.
  Expression operator()(const Expression& b, const Expression& h, const Expression& q,
                        const Expression& kv) const;
};

SPARSETILE_API MaskFunction operator&(const MaskFunction& first, const MaskFunction& second);
SPARSETILE_API MaskFunction operator|(const MaskFunction& first, const MaskFunction& second);

/// The logit that replaces `x`, the scaled and capped product of a query and a key.
class SPARSETILE_API ScoreFunction : public Function {
 public:
  using Body =
      std::function<Expression(const Expression& x, const Expression& b, const Expression& h,
                               const Expression& q, const Expression& kv)>;

  explicit ScoreFunction(const Body& body);
  ScoreFunction(std::string_view steps, std::span<const Tensor> tables)
      : Function(Role::kScore, steps, tables) {}

  /// Records this function within another.
  Expression operator()(const Expression& x, const Expression& b, const Expression& h,
                        const Expression& q, const Expression& kv) const;
};

}  // namespace sparsetile
