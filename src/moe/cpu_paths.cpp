#include "moe/cpu_paths.h"

#include <xxhash.h>

#include <algorithm>

namespace sparsetile::moe {
namespace {

constexpr i64 kChoiceWords = sizeof(Choice) / sizeof(i32);

/// Adds a run of the rows that `fill` appends.
template <class Fill>
void add_run(HopEnd& end, int peer, const Fill& fill) {
  const auto first = static_cast<int>(end.rows.size());
  fill();
  end.runs.push_back({peer, first, static_cast<int>(end.rows.size()) - first});
}

}  // namespace

i64 ChoiceTable::words(const Group& group) {
  const GroupOptions& options = group.options();
  return kFirstTokens + group.ranks() + 1 +
         group.ranks() * options.max_tokens * options.top_k * kChoiceWords;
}

void ChoiceTable::set_token_counts(std::span<const i64> counts) {
  i32* const first = routes_ + kFirstTokens;
  first[0] = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    first[i + 1] = first[i] + static_cast<i32>(counts[i]);
  }
}

std::span<Choice> ChoiceTable::choices(int source, int token, int count) const {
  const i64 top_k = group_.options().top_k;
  auto* const all = reinterpret_cast<Choice*>(routes_ + kFirstTokens + group_.ranks() + 1);
  return {all + (first_token(source) + token) * top_k, static_cast<std::size_t>(count * top_k)};
}

i64 ChoiceTable::used_words() const {
  return reinterpret_cast<i32*>(choices(group_.ranks(), 0, 0).data()) - routes_;
}

u32 ChoiceTable::checksum(u32 signature) const {
  return static_cast<u32>(
      XXH64(routes_ + kSerial, (used_words() - kSerial) * sizeof(i32), signature));
}

void ChoiceTable::seal(u32 signature, u32 serial, i32 rows) {
  routes_[kSerial] = static_cast<i32>(serial);
  routes_[kRows] = rows;
  routes_[kChecksum] = static_cast<i32>(checksum(signature));
}

bool ChoiceTable::is_sealed(u32 signature) const {
  const i64 all_tokens = first_token(group_.ranks());
  return all_tokens >= 0 && all_tokens <= group_.ranks() * group_.options().max_tokens &&
         static_cast<u32>(routes_[kChecksum]) == checksum(signature);
}

Paths find_paths(const Group& group, int rank, const ChoiceTable& table, int round) {
  const int node = group.node_of(rank);
  const int first = round * group.round_tokens();
  const auto tokens_of = [&](int source) {
    return std::clamp(table.tokens(source) - first, 0, group.round_tokens());
  };
  const auto needs = [&](int source, int token, int (Seat::*part)() const, int value) {
    return std::ranges::any_of(table.choices(source, token), [&](const Choice& choice) {
      return (choice.seat.*part)() == value;
    });
  };
  const auto add_tokens = [&](HopEnd& end, int source, int (Seat::*part)() const, int value) {
    for (int i = 0; i < tokens_of(source); ++i) {
      if (needs(source, first + i, part, value)) end.rows.push_back({source, first + i, i});
    }
  };

  Paths paths;
  paths.first_token = first;
  paths.tokens = tokens_of(rank);
  for (int other = 0; other < group.nodes(); ++other) {
    add_run(paths.to_forwarders, group.forwarder(rank, other),
            [&] { add_tokens(paths.to_forwarders, rank, &Seat::node, other); });
  }
  for (const int source : group.lanes(rank)) {
    add_run(paths.from_sources, source,
            [&] { add_tokens(paths.from_sources, source, &Seat::node, node); });
  }
  for (const int peer : group.members(node)) {
    add_run(paths.to_experts, peer, [&] {
      for (int parent = 0; parent < std::ssize(paths.from_sources.rows); ++parent) {
        const HopEnd::Row& row = paths.from_sources.rows[parent];
        if (needs(row.source, row.token, &Seat::home, group.home_of(peer))) {
          paths.to_experts.rows.push_back({row.source, row.token, parent});
        }
      }
    });
    add_run(paths.from_forwarders, peer, [&] {
      for (const int source : group.lanes(peer)) {
        add_tokens(paths.from_forwarders, source, &Seat::home, group.home_of(rank));
      }
    });
  }
  return paths;
}

}  // namespace sparsetile::moe
