// Every operation at each of its types, with its loop over a vector and its bounds.

#include "mask/catalogue.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "core/errors.h"
#include "mask/kernels/operations.h"

namespace sparsetile::mask {
namespace {

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float> ? Type::kFloat
                         : std::is_same_v<T, i64> ? Type::kInt64
                                                  : Type::kInt32;

template <class T>
auto range_in(const Bounds& bounds) {
  if constexpr (std::is_same_v<T, float>) {
    return bounds.reals;
  } else {
    return bounds.integers;
  }
}

template <class Op, class Places, class... Operands>
struct Instance;

template <class Op, std::size_t... kPlaces, class... Operands>
struct Instance<Op, std::index_sequence<kPlaces...>, Operands...> {
  using Result = decltype(Op::of(Operands{}...));

  [[gnu::always_inline]] static void loop(int lanes, Result* __restrict result,
                                          const Operands* __restrict... operands) {
    const int count = lanes & -kLaneMultiple;  // Tells the compiler that no tail is left.
    for (int lane = 0; lane < count; ++lane) result[lane] = Op::of(operands[lane]...);
  }

  [[gnu::flatten]] static void run(void* result, const void* const* operands, int lanes) {
    loop(lanes, static_cast<Result*>(result), static_cast<const Operands*>(operands[kPlaces])...);
  }

#ifdef __x86_64__
  // Without FMA, so that every processor rounds alike.
  [[gnu::flatten, gnu::target("avx2")]] static void run_avx2(void* result,
                                                             const void* const* operands,
                                                             int lanes) {
    loop(lanes, static_cast<Result*>(result), static_cast<const Operands*>(operands[kPlaces])...);
  }
#endif

  static Bounds over(const Bounds* operands) {
    return to_bounds(Op::over(range_in<Operands>(operands[kPlaces])...));
  }
};

struct Entry {
  Operation operation;
  std::array<Type, 3> operands;
};

template <class Op, class... Operands>
Entry entry(std::string_view name) {
  using Code = Instance<Op, std::index_sequence_for<Operands...>, Operands...>;
  Entry made{{name, sizeof...(Operands), kTypeOf<typename Code::Result>, Code::run, Code::over},
             {kTypeOf<Operands>...}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) made.operation.run = Code::run_avx2;
#endif
  return made;
}

// An operation's name is also how generated kernels spell it.
#define AT(Op, ...) entry<op::Op, __VA_ARGS__>(#Op)
#define ON_INTEGERS(Op) AT(Op, i32, i32), AT(Op, i64, i64)
#define ON_NUMBERS(Op) ON_INTEGERS(Op), AT(Op, float, float)

std::span<const Entry> catalogue() {
  // clang-format off
  static const Entry kEntries[]{
      AT(Widen, i32), AT(WidenUnsigned, i32), AT(Narrow, i64),
      AT(ToFloat, i32), AT(ToFloat, i64), AT(Truncate, float),
      ON_NUMBERS(Add), ON_NUMBERS(Subtract), ON_NUMBERS(Multiply), ON_NUMBERS(FloorDivide),
      ON_NUMBERS(Modulo), ON_NUMBERS(Minimum), ON_NUMBERS(Maximum),
      AT(LooseAdd, float, float), AT(Divide, float, float),
      AT(Power, i64, i64), AT(Power, float, float),
      AT(Abs, i32), AT(Abs, i64), AT(Abs, float),
      AT(Floor, float), AT(Sqrt, float), AT(Exp2, float), AT(Tanh, float),
      AT(Log2, float), AT(Sin, float), AT(Cos, float),
      ON_INTEGERS(ShiftLeft), ON_INTEGERS(ShiftRight), ON_INTEGERS(And), ON_INTEGERS(Or),
      ON_INTEGERS(Xor), ON_NUMBERS(Equal), ON_NUMBERS(Less), ON_NUMBERS(LessEqual),
      AT(Where, i32, i32, i32), AT(Where, i32, i64, i64), AT(Where, i32, float, float),
      ON_INTEGERS(Place), AT(LoadUInt8, i64), AT(LoadInt8, i64), AT(LoadInt16, i64),
      AT(LoadInt32, i64), AT(LoadInt64, i64), AT(LoadBFloat16, i64), AT(LoadFloat16, i64),
      AT(LoadFloat32, i64), AT(LoadFloat64, i64)};
  // clang-format on
  return kEntries;
}

}  // namespace

const Operation& find_operation(std::string_view name, std::span<const Type> operands) {
  for (const auto& [operation, types] : catalogue()) {
    if (operation.name == name &&
        std::ranges::equal(operands, std::span(types).first(operation.arity))) {
      return operation;
    }
  }
  fail<Error>("expression", "{} has no form for the types of its operands", name);
}

}  // namespace sparsetile::mask
