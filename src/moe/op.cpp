// A rank's calls: checks the arguments, and takes part even in a call that it refuses.

#include <array>
#include <atomic>
#include <utility>

#include "core/checks.h"
#include "core/tensor.h"
#include "layout/host_view.h"
#include "moe/engine.h"

namespace sparsetile::moe {
namespace {

constexpr Checks kDispatch("dispatch");
constexpr Checks kCombine("combine");

/// Checks a rank's tensors against its group.
class RankChecks {
 public:
  RankChecks(const Checks& check, const Engine& engine)
      : check_(check), engine_(engine), options_(engine.group().options()) {}

  Argument view(std::string_view name, const Tensor& tensor) const {
    const Argument argument{name, &tensor};
    Tensor group;
    group.device = options_.device;
    check_.view(argument, {"the group", &group});
    if (tensor.device.type != options_.device.type) {
      check_.fail("{} is on {}, expected {} as the group is", name, to_string(tensor.device),
                  to_string(options_.device));
    }
    return argument;
  }

  Argument exactly(std::string_view name, const Tensor& tensor, DType dtype,
                   const Dims& shape) const {
    const Argument argument = view(name, tensor);
    check_.dtype(argument, dtype);
    check_.shape(argument, shape);
    return argument;
  }

  /// A tensor that must be there just when `wanted`.
  Argument only_with(bool wanted, std::string_view reason, std::string_view name,
                     const std::optional<Tensor>& tensor, DType dtype, const Dims& shape) const {
    if (wanted != tensor.has_value()) {
      check_.fail("{} is {}, expected it just with {}", name, wanted ? "missing" : "given", reason);
    }
    return wanted ? exactly(name, *tensor, dtype, shape) : Argument{name};
  }

  /// The rows of a matrix that is `width` wide.
  i64 rows_of(const Argument& argument, i64 width, std::string_view width_name) const {
    if (argument->rank() != 2 || argument->shape[1] != width) {
      check_.fail("{} has shape {}, expected rows of {}, {}", argument.name,
                  to_string(argument->shape), width_name, width);
    }
    return argument->shape[0];
  }

  Argument routes(const Tensor& tensor) const {
    const Argument argument = exactly("routes", tensor, DType::kInt32, {engine_.route_words()});
    contiguous_rows(argument);
    check_.data(argument);
    return argument;
  }

  void contiguous_rows(const Argument& argument) const {
    if (element_count(argument->shape) > 0 && argument->shape.back() > 1 &&
        argument->strides.back() != 1) {
      check_.fail("{} has strides {}, expected a contiguous last dimension", argument.name,
                  to_string(argument->strides));
    }
  }

 private:
  const Checks& check_;
  const Engine& engine_;
  const GroupOptions& options_;
};

void check_expert_ids(const Tensor& expert_ids, i64 experts, void* stream) {
  const layout::HostView ids(expert_ids, stream);
  for (i64 token = 0; token < ids->shape[0]; ++token) {
    for (i64 k = 0; k < ids->shape[1]; ++k) {
      if (const i64 id = integer_at(*ids, token, k); id < -1 || id >= experts) {
        kDispatch.fail("expert_ids[{}, {}] is {}, expected -1 or one of {} experts", token, k, id,
                       experts);
      }
    }
  }
}

/// The arguments of a dispatch, by whether it writes them.
struct DispatchArguments {
  std::array<Argument, 5> inputs;
  std::array<Argument, 6> results;
};

void check_cargo(const Engine& engine, const DispatchCall& call, DispatchArguments& arguments) {
  const GroupOptions& options = engine.group().options();
  const RankChecks check(kDispatch, engine);
  const auto& [cargo, tokens, got, refusal] = call;
  const i64 count = call.token_count();
  const bool fp8 = cargo == Cargo::kFp8;
  const bool quantised = tokens.x.dtype == DType::kFloat8E4M3;
  const bool tagged = options.tag_words > 0;
  if (!fp8 && (quantised || options.fp8_only)) {
    kDispatch.fail("rows is {}, expected e4m3 since {}", to_string(got.rows.dtype),
                   quantised ? "x is" : "the group is fp8_only");
  }
  const i64 scales = ceil_div<i64>(options.hidden, kScaleColumns);
  arguments.inputs[2] = check.exactly("x", tokens.x, quantised ? tokens.x.dtype : options.dtype,
                                      {count, options.hidden});
  arguments.inputs[3] = check.only_with(quantised, "e4m3 x", "x's scales", tokens.scales,
                                        DType::kFloat32, {count, scales});
  arguments.inputs[4] = check.only_with(tagged, "tag_words", "tags", tokens.tags, DType::kInt32,
                                        {count, options.tag_words});

  const i64 capacity = engine.group().capacity(engine.rank());
  const i64 experts = std::ssize(engine.group().experts_of(engine.rank()));
  const bool by_expert = options.rows_per_expert && got.scales && got.scales->rank() == 3;
  arguments.results[1] = check.exactly("rows", got.rows, fp8 ? got.rows.dtype : options.dtype,
                                       {capacity, options.hidden});
  check.contiguous_rows(arguments.results[1]);
  arguments.results[2] =
      check.exactly("expert_starts", got.expert_starts, DType::kInt32, {experts});
  arguments.results[3] = check.exactly("expert_ends", got.expert_ends, DType::kInt32, {experts});
  arguments.results[4] = check.only_with(
      fp8, "e4m3 rows", "the rows' scales", got.scales, DType::kFloat32,
      by_expert ? Dims{experts, *options.rows_per_expert, scales} : Dims{capacity, scales});
  arguments.results[5] = check.only_with(tagged, "tag_words", "the rows' tags", got.tags,
                                         DType::kInt32, {capacity, options.tag_words});
}

/// Sets `refusal` if there is a more telling one than it holds.
void check_dispatch(const Engine& engine, const DispatchCall& call, void* stream, Fault& refusal) {
  const GroupOptions& options = engine.group().options();
  const RankChecks check(kDispatch, engine);
  const Argument ids = check.view("expert_ids", call.tokens.expert_ids);
  const Argument weights = check.view("weights", call.tokens.weights);
  kDispatch.integer(ids);
  kDispatch.floating(weights);
  const i64 count = check.rows_of(ids, options.top_k, "top_k");
  if (count > options.max_tokens) {
    refusal = Fault::of(Trouble::kTooManyTokens, false, engine.rank(), count);
    engine.group().raise(refusal);
  }
  kDispatch.shape(weights, ids->shape);
  DispatchArguments arguments{{ids, weights}, {check.routes(call.got.routes)}};
  if (call.cargo != Cargo::kNothing) check_cargo(engine, call, arguments);
  kDispatch.memory(arguments.inputs, arguments.results);
  if (count > 0 && checks_values()) check_expert_ids(*ids.tensor, options.experts, stream);
}

void run_dispatch(Engine& engine, const DispatchCall& call, const Context& context) {
  const auto lock = engine.lock();
  Fault refusal = Fault::of(Trouble::kRefused, false, engine.rank());
  try {
    check_dispatch(engine, call, context.stream, refusal);
  } catch (const InvalidArgument&) {
    engine.dispatch({.cargo = call.cargo, .refusal = refusal}, context.stream);
    throw;
  }
  engine.dispatch(call, context.stream);
  if (checks_values()) engine.check(context.stream);
}

void check_combine(const Engine& engine, const Tensor& expert_rows, const Tensor& routes,
                   const Tensor& out) {
  const GroupOptions& options = engine.group().options();
  const RankChecks check(kCombine, engine);
  const auto matrix = [&](std::string_view name, const Tensor& tensor, i64 most_rows) {
    const Argument argument = check.view(name, tensor);
    kCombine.dtype(argument, options.dtype);
    if (check.rows_of(argument, options.hidden, "hidden") > most_rows) {
      kCombine.fail("{} has {} rows, expected at most {}", name, tensor.shape[0], most_rows);
    }
    return argument;
  };
  const std::array inputs{
      matrix("expert_rows", expert_rows, engine.group().capacity(engine.rank())),
      check.routes(routes)};
  kCombine.memory(inputs, std::array{matrix("out", out, options.max_tokens)});
}

/// Null if they cannot be this rank's.
const i32* readable_routes(const Engine& engine, const Tensor& routes) {
  try {
    return static_cast<const i32*>(RankChecks(kCombine, engine).routes(routes)->data);
  } catch (const InvalidArgument&) {
    return nullptr;
  }
}

Engine& engine_of(const std::unique_ptr<Engine>& engine) {
  if (engine == nullptr) fail("moe", "the rank was moved from, expected a member of a group");
  return *engine;
}

u32 next_signature() {
  static std::atomic<u32> engines{0};
  return 0x9E3779B9U * ++engines;
}

}  // namespace

Engine::Engine(Group group, int rank, std::unique_ptr<Transport> transport)
    : group_(std::move(group)),
      rank_(rank),
      node_(group_.node_of(rank)),
      signature_(next_signature()),
      transport_(std::move(transport)) {}

Rank::Rank(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
Rank::~Rank() = default;
Rank::Rank(Rank&& other) noexcept = default;
Rank& Rank::operator=(Rank&& other) noexcept = default;

int Rank::index() const { return engine_of(engine_).rank(); }
int Rank::ranks() const { return engine_of(engine_).group().ranks(); }
const GroupOptions& Rank::options() const { return engine_of(engine_).group().options(); }
std::int64_t Rank::capacity() const { return engine_of(engine_).group().capacity(index()); }
std::int64_t Rank::route_words() const { return engine_of(engine_).route_words(); }

std::span<const int> Rank::local_experts() const {
  return engine_of(engine_).group().experts_of(index());
}

void Rank::dispatch(const Tokens& tokens, const Dispatched& got, const Context& context) {
  const Cargo cargo = got.rows.dtype == DType::kFloat8E4M3 ? Cargo::kFp8 : Cargo::kPlain;
  run_dispatch(engine_of(engine_), {cargo, tokens, got}, context);
}

void Rank::route(const Tensor& expert_ids, const Tensor& weights, const Tensor& routes,
                 const Context& context) {
  DispatchCall call{Cargo::kNothing};
  call.tokens.expert_ids = expert_ids;
  call.tokens.weights = weights;
  call.got.routes = routes;
  run_dispatch(engine_of(engine_), call, context);
}

void Rank::combine(const Tensor& expert_rows, const Tensor& routes, const Tensor& out,
                   const Context& context) {
  Engine& engine = engine_of(engine_);
  try {
    check_combine(engine, expert_rows, routes, out);
  } catch (const InvalidArgument&) {
    refuse(Call::kCombine, routes, context);
    throw;
  }
  const auto lock = engine.lock();
  engine.combine({expert_rows, static_cast<const i32*>(routes.data), out}, context.stream);
  if (checks_values()) engine.check(context.stream);
}

void Rank::refuse(Call call, const std::optional<Tensor>& routes, const Context& context) {
  Engine& engine = engine_of(engine_);
  const auto lock = engine.lock();
  const Fault refusal = Fault::of(Trouble::kRefused, call == Call::kCombine, engine.rank());
  if (call == Call::kCombine) {
    engine.combine(
        {.routes = routes ? readable_routes(engine, *routes) : nullptr, .refusal = refusal},
        context.stream);
  } else {
    engine.dispatch(
        {.cargo = call == Call::kRoute ? Cargo::kNothing : Cargo::kPlain, .refusal = refusal},
        context.stream);
  }
}

void Rank::check(const Context& context) {
  const auto lock = engine_of(engine_).lock();
  engine_->check(context.stream);
}

Traffic Rank::traffic(const Context& context) {
  const auto lock = engine_of(engine_).lock();
  return engine_->traffic(context.stream);
}

}  // namespace sparsetile::moe
