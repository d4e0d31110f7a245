#include "moe/group.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <utility>

#include "core/errors.h"
#include "core/tensor.h"
#include "moe/kernels/params.h"

namespace sparsetile::moe {
namespace {

constexpr i64 kMaxHidden = 1 << 20;
constexpr i64 kMaxEntries = 1 << 30;
constexpr i64 kMaxTagWords = 1024;
constexpr i64 kMaxRounds = 4096;
constexpr double kMaxTimeout = 1e6;
/// What the default ring allows the largest buffer, which has a row for every rank's tokens.
constexpr i64 kRingBytes = i64{512} << 20;

void require_range(std::string_view operation, std::string_view name, i64 value, i64 least,
                   i64 most = INT32_MAX) {
  if (value < least) fail(operation, "{} is {}, expected at least {}", name, value, least);
  if (value > most)
    fail<Unsupported>(operation, "{} is {}, expected at most {}", name, value, most);
}

}  // namespace

Group::Group(std::string_view operation, int ranks, GroupOptions options)
    : options_(std::move(options)) {
  check_sizes(operation, ranks);
  place_ranks(operation, ranks);
  place_experts(operation);
  size_buffers(operation);
}

void Group::check_sizes(std::string_view operation, int ranks) const {
  require_range(operation, "ranks", ranks, 1, kMaxRanks);
  require_range(operation, "experts", options_.experts, 1, kMaxExperts);
  require_range(operation, "hidden", options_.hidden, 1, kMaxHidden);
  require_range(operation, "top_k", options_.top_k, 1, on_gpu() ? kMaxTopK : kMaxExperts);
  require_range(operation, "max_tokens", options_.max_tokens, 1);
  require_range(operation, "ranks * max_tokens * top_k",
                ranks * options_.max_tokens * options_.top_k, 1, kMaxEntries);
  require_range(operation, "align", options_.align, 1);
  require_range(operation, "tag_words", options_.tag_words, 0, kMaxTagWords);
  require_range(operation, "capacity", options_.capacity.value_or(0), 0);
  require_range(operation, "rows_per_expert", options_.rows_per_expert.value_or(1), 1);
  require_range(operation, "max_sms", options_.max_sms.value_or(1), 1);
  require_range(operation, "ring_tokens", options_.ring_tokens.value_or(1), 1, INT64_MAX);
  if (options_.rows_per_expert && (options_.capacity || options_.align != 1)) {
    fail(operation, "rows_per_expert is given with align or capacity, expected one or the others");
  }
  if (!(options_.timeout > 0 && options_.timeout <= kMaxTimeout)) {
    fail(operation, "timeout is {}, expected seconds above 0 and at most {}", options_.timeout,
         kMaxTimeout);
  }
  if (!is_floating(options_.dtype)) {
    fail(operation, "the type is {}, expected bfloat16, float16 or float32",
         to_string(options_.dtype));
  }
  if (on_gpu() && options_.dtype == DType::kFloat32) {
    fail<Unsupported>(operation, "the type is float32, expected bfloat16 or float16 on the GPU");
  }
}

void Group::place_ranks(std::string_view operation, int ranks) {
  std::vector<int>& node_of = options_.nodes;
  if (node_of.empty()) node_of.assign(ranks, 0);
  if (std::ssize(node_of) != ranks) {
    fail(operation, "nodes has {} entries, expected one for each of {} ranks", node_of.size(),
         ranks);
  }
  const std::set<int> names(node_of.begin(), node_of.end());
  members_.resize(names.size());
  for (int rank = 0; rank < ranks; ++rank) {
    node_of[rank] = static_cast<int>(std::distance(names.begin(), names.find(node_of[rank])));
    member_of_.push_back(static_cast<int>(members_[node_of[rank]].size()));
    members_[node_of[rank]].push_back(rank);
  }
  lanes_.resize(ranks);
  for (int source = 0; source < ranks; ++source) {
    for (int node = 0; node < nodes(); ++node) lanes_[forwarder(source, node)].push_back(source);
  }
}

void Group::place_experts(std::string_view operation) {
  std::vector<int>& placement = options_.placement;
  const i64 experts = options_.experts;
  if (placement.empty()) {
    for (int rank = 0; rank < ranks(); ++rank) {
      placement.insert(placement.end(), experts / ranks() + (rank < experts % ranks() ? 1 : 0),
                       rank);
    }
  }
  if (std::ssize(placement) != experts) {
    fail(operation, "placement has {} entries, expected one for each of {} experts",
         placement.size(), experts);
  }
  experts_.resize(ranks());
  for (int expert = 0; expert < experts; ++expert) {
    const int rank = placement[expert];
    if (rank < 0 || rank >= ranks()) {
      fail(operation, "placement[{}] is {}, expected one of {} ranks", expert, rank, ranks());
    }
    seats_.push_back(
        Seat::of(node_of(rank), member_of(rank), static_cast<int>(experts_[rank].size())));
    experts_[rank].push_back(expert);
  }
  if (on_gpu()) {
    require_range(operation, "ranks * the most experts on one rank", ranks() * most_local_experts(),
                  1, kMaxSourceCounts);
  }
}

void Group::size_buffers(std::string_view operation) {
  const i64 worst_rows = options_.rows_per_expert ? *options_.rows_per_expert * most_local_experts()
                                                  : worst_capacity();
  require_range(operation, "the most rows that a rank can receive", worst_rows, 0);
  if (!options_.rows_per_expert) options_.capacity = options_.capacity.value_or(worst_rows);

  const i64 tokens = options_.max_tokens;
  const i64 fitting = kRingBytes / (i64{ranks()} * sum_row().stride());
  const i64 least = 2 * ceil_div(tokens, kMaxRounds);
  const i64 ring = std::min<i64>(tokens, options_.ring_tokens.value_or(std::max(fitting, least)));
  options_.ring_tokens = ring;
  round_tokens_ = static_cast<int>(ring == tokens ? tokens : std::max<i64>(ring / 2, 1));
  require_range(operation, "the rounds that ring_tokens makes of max_tokens",
                ceil_div<i64>(tokens, round_tokens_), 1, kMaxRounds);
}

i64 Group::most_local_experts() const {
  return std::ssize(std::ranges::max(experts_, {}, &std::vector<int>::size));
}

i64 Group::worst_capacity() const {
  return round_up<i64>(most_entries() + (most_local_experts() - 1) * (options_.align - 1),
                       options_.align);
}

Shelves Group::shelves() const {
  return {static_cast<u32>(options_.align), static_cast<u32>(options_.capacity.value_or(0)),
          static_cast<u32>(options_.rows_per_expert.value_or(0))};
}

i64 Group::capacity(int rank) const {
  return options_.capacity ? *options_.capacity
                           : *options_.rows_per_expert * std::ssize(experts_[rank]);
}

bool Group::can_overflow() const {
  return shelves().limit() < (options_.rows_per_expert ? most_entries() : worst_capacity());
}

WireRow Group::wire_row(Cargo cargo) const {
  const auto hidden = static_cast<int>(options_.hidden);
  const auto tags = static_cast<int>(options_.tag_words);
  if (cargo == Cargo::kFp8) return {hidden, ceil_div(hidden, kScaleColumns), tags};
  return cargo == Cargo::kPlain ? WireRow{sum_row().number_bytes, 0, tags} : WireRow{};
}

int Group::dispatch_stride() const {
  return std::max(wire_row(Cargo::kFp8).stride(),
                  options_.fp8_only ? 0 : wire_row(Cargo::kPlain).stride());
}

WireRow Group::sum_row() const {
  return {static_cast<int>(options_.hidden) * size_of(options_.dtype)};
}

void Group::raise(Fault fault, std::string_view remark) const {
  const std::string_view operation = fault.in_combine() ? "combine" : "dispatch";
  const int rank = fault.rank();
  switch (fault.trouble()) {
    case Trouble::kTooManyTokens:
      fail(operation, "rank {} has {} tokens, expected at most max_tokens, {}", rank, fault.value(),
           options_.max_tokens);
    case Trouble::kOtherCargo:
      fail(operation, "rank {} sends {}, expected the same from every rank", rank,
           std::array{"no rows", "plain rows", "FP8 rows"}.at(fault.value()));
    case Trouble::kOverflow:
      fail(operation, "rank {} would receive {} rows, expected at most {}, {}", rank, fault.value(),
           options_.rows_per_expert ? "rows_per_expert" : "the capacity", shelves().limit());
    case Trouble::kWrongRoutes:
      fail(operation,
           "on rank {}, the routes are not those of a dispatch that fits expert_rows and out",
           rank);
    case Trouble::kOtherDispatch:
      fail(operation, "rank {} combines another dispatch, expected the same on every rank", rank);
    case Trouble::kTimeout:
      fail<Timeout>(operation, "rank {} has gone, or did not answer within {} s{}", rank,
                    options_.timeout, remark);
    case Trouble::kOutOfOrder:
      fail(operation, "rank {} is in another call, expected the same calls in the same order",
           rank);
    case Trouble::kOverlap:
      fail(operation, "two calls of rank {} ran at once, expected graphs to replay in turn", rank);
    default:
      fail(operation, "rank {} refused its arguments; its own error says why", rank);
  }
}

}  // namespace sparsetile::moe
