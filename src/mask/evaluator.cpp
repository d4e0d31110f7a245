#include "mask/evaluator.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/arithmetic.h"
#include "mask/cuda.h"

namespace sparsetile::mask {
namespace {

template <class T, class Register>
T* lanes_of(Register& storage) {
  return reinterpret_cast<T*>(storage.bytes);
}

/// Calls `visit` with a value of the C++ type that holds `type`.
template <class Visit>
decltype(auto) with_type(Type type, const Visit& visit) {
  if (type == Type::kInt32) return visit(i32{});
  if (type == Type::kInt64) return visit(i64{});
  return visit(float{});
}

/// Sets the first lanes of `target` to one lane of `source`.
template <class Register>
void broadcast(Type type, const Register& source, int lane, Register& target, int lanes) {
  with_type(type, [&]<class T>(T) {
    std::fill_n(lanes_of<T>(target), round_up(lanes, kLaneMultiple),
                T{lanes_of<const T>(source)[lane]});
  });
}

int lanes_from(std::int64_t done, std::int64_t count) {
  return static_cast<int>(std::min<std::int64_t>(Evaluator::kLanes, count - done));
}

}  // namespace

Evaluator::Evaluator(const Function& function)
    : program_(function.program()),
      registers_(program_.nodes.size()),
      lines_(std::max(program_.queries.edge.size(), program_.keys.edge.size())),
      bounds_(program_.nodes.size()) {
  const Captures values = captures(&function);
  for (const int index : program_.head.nodes) {
    const Node& node = program_.nodes[index];
    const bool captured = node.source == Node::Source::kCapture;
    if (!captured && node.source != Node::Source::kLiteral) continue;
    const i64 word = captured ? values.word[node.value] : node.value;
    if (node.type == Type::kInt64) {
      std::fill_n(lanes_of<i64>(registers_[index]), kLanes, word);
    } else {  // A float's word holds its bits.
      std::fill_n(lanes_of<u32>(registers_[index]), kLanes, static_cast<u32>(word));
    }
  }
}

void Evaluator::run(const std::vector<int>& nodes, int lanes) {
  for (const int index : nodes) {
    const Node& node = program_.nodes[index];
    if (node.operation == nullptr) continue;
    const std::array<const void*, 3> operands{&registers_[node.operands[0]],
                                              &registers_[node.operands[1]],
                                              &registers_[node.operands[2]]};
    node.operation->run(&registers_[index], operands.data(), round_up(lanes, kLaneMultiple));
  }
}

void Evaluator::enter_head(std::int64_t b, std::int64_t h) {
  if (!program_.reads(kBatch)) b = 0;
  if (!program_.reads(kHead)) h = 0;
  if (b == b_ && h == h_) return;
  b_ = b;
  h_ = h;
  std::fill_n(lanes_of<i32>(registers_[kBatch]), kLanes, static_cast<i32>(b));
  std::fill_n(lanes_of<i32>(registers_[kHead]), kLanes, static_cast<i32>(h));
  run(program_.head.nodes, 1);
  for (const int index : program_.head.nodes) {
    const Node& node = program_.nodes[index];
    if (node.operation == nullptr) continue;
    broadcast(node.type, registers_[index], 0, registers_[index], kLanes);
  }
}

const Stage& Evaluator::run_axis(Variable axis, std::int64_t first, int lanes) {
  i32* positions = lanes_of<i32>(registers_[axis]);
  for (int lane = 0; lane < round_up(lanes, kLaneMultiple); ++lane) {
    positions[lane] = static_cast<i32>(first) + lane;
  }
  const Stage& stage = axis == kQuery ? program_.queries : program_.keys;
  run(stage.nodes, lanes);
  return stage;
}

/// Readies the registers for each vector of pairs in turn, and calls `visit(line, first, lanes)`
/// while it returns true. A vector starts at `first` on the axis `along`, and at `line` on the
/// other.
template <class Visit>
void Evaluator::for_each_line(const Rectangle& pairs, Variable along, const Visit& visit) {
  const bool by_key = along == kKey;
  const std::int64_t line_count = by_key ? pairs.queries : pairs.keys;
  const std::int64_t length = by_key ? pairs.keys : pairs.queries;
  for (std::int64_t done = 0; done < line_count; done += kLanes) {
    const int lines = lanes_from(done, line_count);
    const std::vector<int>& edge =
        run_axis(by_key ? kQuery : kKey, (by_key ? pairs.q : pairs.kv) + done, lines).edge;
    for (std::size_t i = 0; i < edge.size(); ++i) {
      std::memcpy(&lines_[i], &registers_[edge[i]], lines * sizeof(i64));
    }
    for (std::int64_t first = 0; first < length; first += kLanes) {
      const int lanes = lanes_from(first, length);
      run_axis(along, (by_key ? pairs.kv : pairs.q) + first, lanes);
      for (int line = 0; line < lines; ++line) {
        for (std::size_t i = 0; i < edge.size(); ++i) {
          broadcast(program_.nodes[edge[i]].type, lines_[i], line, registers_[edge[i]], lanes);
        }
        if (!visit(done + line, first, lanes)) return;
      }
    }
  }
}

void Evaluator::apply(const Rectangle& pairs, const Logits& logits) {
  enter_head(pairs.b, pairs.h);
  // With both strides 1, the rectangle is a single line.
  const bool by_key = logits.key_stride == 1 && (logits.query_stride != 1 || pairs.keys > 1);
  const std::int64_t line_stride = by_key ? logits.query_stride : logits.key_stride;
  const bool is_score = program_.nodes[program_.result].type == Type::kFloat;
  const Register& result = registers_[program_.result];
  for_each_line(pairs, by_key ? kKey : kQuery,
                [&](std::int64_t line, std::int64_t first, int lanes) {
                  float* x = logits.data + line * line_stride + first;
                  if (is_score) std::memcpy(&registers_[kScore], x, lanes * sizeof(float));
                  run(program_.pairs.nodes, lanes);
                  if (is_score) {
                    std::memcpy(x, &result, lanes * sizeof(float));
                    return true;
                  }
                  const i32* allowed = lanes_of<const i32>(result);
                  for (int lane = 0; lane < lanes; ++lane) {
                    const float logit = x[lane];
                    x[lane] = allowed[lane] != 0 ? logit : -std::numeric_limits<float>::infinity();
                  }
                  return true;
                });
}

Kind Evaluator::scan(const Rectangle& pairs) {
  i32 any = 0;
  i32 all = 1;
  for_each_line(pairs, kKey, [&](std::int64_t, std::int64_t, int lanes) {
    run(program_.pairs.nodes, lanes);
    const i32* allowed = lanes_of<const i32>(registers_[program_.result]);
    for (int lane = 0; lane < lanes; ++lane) {
      any |= allowed[lane];
      all &= allowed[lane];
    }
    return any == all;
  });
  return all != 0 ? Kind::kFull : any != 0 ? Kind::kPartial : Kind::kEmpty;
}

Bounds Evaluator::measure(int node, int lanes) const {
  return with_type(program_.nodes[node].type, [&]<class T>(T) {
    const T* values = lanes_of<const T>(registers_[node]);
    auto range = point(values[0]);
    for (int lane = 1; lane < lanes; ++lane) range = hull(range, point(values[lane]));
    return to_bounds(range);
  });
}

void Evaluator::measure_columns(const Rectangle& pairs, std::int64_t side) {
  const std::array columns{b_, h_, pairs.kv, pairs.keys, side};
  if (columns == columns_of_) return;
  columns_of_ = columns;
  column_bounds_.clear();
  for (std::int64_t first = 0; first < pairs.keys; first += side) {
    const int lanes = static_cast<int>(std::min(side, pairs.keys - first));
    for (const int node : run_axis(kKey, pairs.kv + first, lanes).edge) {
      column_bounds_.push_back(measure(node, lanes));
    }
  }
}

Integers Evaluator::bound_pairs() {
  for (const int index : program_.pairs.nodes) {
    const Node& node = program_.nodes[index];
    const std::array operands{bounds_[node.operands[0]], bounds_[node.operands[1]],
                              bounds_[node.operands[2]]};
    bounds_[index] = node.operation->over(operands.data());
  }
  return bounds_[program_.result].integers;
}

void Evaluator::classify(const Rectangle& pairs, std::int64_t side, std::span<Kind> kinds) {
  enter_head(pairs.b, pairs.h);
  measure_columns(pairs, side);
  for (const int node : program_.head.edge) bounds_[node] = measure(node, 1);
  const int queries = static_cast<int>(pairs.queries);
  for (const int node : run_axis(kQuery, pairs.q, queries).edge) {
    bounds_[node] = measure(node, queries);
  }
  auto column = column_bounds_.begin();
  for (std::int64_t first = 0; first < pairs.keys; first += side) {
    for (const int node : program_.keys.edge) bounds_[node] = *column++;
    const Integers range = bound_pairs();
    Rectangle block = pairs;
    block.kv += first;
    block.keys = std::min(side, pairs.keys - first);
    kinds[first / side] = range.high == 0  ? Kind::kEmpty
                          : range.low == 1 ? Kind::kFull
                                           : scan(block);
  }
}

}  // namespace sparsetile::mask
