// The ledger's part of `begin`: a plan that changes nothing, and a commit that cannot fail.

#include <algorithm>
#include <limits>
#include <utility>

#include "kv_cache/ledger.h"

namespace sparsetile::kv {
namespace {

constexpr std::int64_t kMaxPosition = std::numeric_limits<i32>::max();

/// Numbers the nodes in depth-first order, and gives the tree's height.
i32 number_nodes(std::span<const i32> parents, Node* nodes) {
  const auto count = static_cast<i32>(parents.size());
  // Until a node has its entry, `exit` is the size of its subtree.
  std::fill_n(nodes, count, Node{0, 0, 1});
  for (i32 i = count - 1; i >= 0; --i) {
    if (parents[i] >= 0) nodes[parents[i]].exit += nodes[i].exit;
  }
  // From then on it is the next free number under it, which its last child brings to the end.
  Node top{-1, 0, 0};
  i32 height = 0;
  for (i32 i = 0; i < count; ++i) {
    Node& parent = parents[i] < 0 ? top : nodes[parents[i]];
    const i32 size = nodes[i].exit;
    nodes[i] = {parent.depth + 1, parent.exit, parent.exit + 1};
    parent.exit += size;
    height = std::max(height, nodes[i].depth + 1);
  }
  return height;
}

void add_to_facts(const Entry& entry, StepFacts& facts) {
  const bool tree = entry.tree_at != 0;
  if (facts.sequences == 0) facts.common_window = entry.window;
  if (tree || entry.sinks > 0 || facts.common_window != entry.window) facts.common_window.reset();
  facts.displaced |= tree || entry.dropped > 0;
  facts.distorted |= tree || (entry.dropped > 0 && entry.sinks > 0);
  facts.width = std::max(facts.width, entry.patch_end);
  facts.tokens += entry.queries;
  ++facts.sequences;
}

}  // namespace

Plan::Growth Ledger::plan_growth(const Checks& check, std::int64_t seq, std::int64_t tokens,
                                 std::span<const std::int64_t> parents) {
  Sequence& sequence = change(check, seq);
  if (sequence.planned_in == plans_) check.fail("seqs names {} twice, expected it once", seq);
  sequence.planned_in = plans_;
  if (tokens < 0 || tokens > max_tokens_) {
    check.fail("sequence {} gets {} tokens, expected from 0 to max_step_tokens, {}", seq, tokens,
               max_tokens_);
  }
  if (!is_chain(sequence.tree)) {
    check.fail("sequence {} has a draft tree, expected accept before its next step", seq);
  }
  if (sequence.length + tokens > kMaxPosition) {
    check.fail<Unsupported>("sequence {} would have {} tokens, expected at most {}", seq,
                            sequence.length + tokens, kMaxPosition);
  }
  if (!parents.empty() && std::ssize(parents) != tokens) {
    check.fail("sequence {} has {} parents, expected one for each of its {} new tokens", seq,
               parents.size(), tokens);
  }
  for (std::int64_t i = 0; i < std::ssize(parents); ++i) {
    if (parents[i] >= -1 && parents[i] < i) continue;
    check.fail("token {} of sequence {} has parent {}, expected an earlier token or -1", i, seq,
               parents[i]);
  }
  const i32 left_behind = sequence.places() - sequence.window - sequence.sink_end;
  const i32 room = static_cast<i32>(sequence.pages.size()) * page_size_ - sequence.places();
  return {.sequence = &sequence,
          .tokens = static_cast<i32>(tokens),
          .drops = left_behind < page_size_ ? 0 : left_behind / page_size_,
          .takes = tokens <= room ? 0 : pages_for(tokens - room),
          .copies = tokens > 0 && room > 0,  // `check_room` keeps it if the page is shared.
          .patch_begin = 0,
          .tree = {parents.begin(), parents.end()}};
}

std::span<const i32> Ledger::dropped_by(const Plan::Growth& growth) const {
  if (growth.drops == 0) return {};
  return std::span(growth.sequence->pages)
      .subspan(growth.sequence->sink_end / page_size_, growth.drops);
}

/// Sequences of the step may share pages, so it lets go of them in trial, and takes that back.
/// All drops come before any copy: no page that a copy reads is then free to be written.
void Ledger::check_room(const Checks& check, Plan& plan) {
  std::int64_t available = free_pages();
  std::int64_t needed = 0;
  for (const Plan::Growth& growth : plan.growths) {
    for (const i32 page : dropped_by(growth)) available += --holders_[page] == 0 ? 1 : 0;
  }
  for (Plan::Growth& growth : plan.growths) {
    growth.copies = growth.copies && holders_[growth.sequence->pages.back()] > 1;
    if (growth.copies) --holders_[growth.sequence->pages.back()];
    plan.copies += growth.copies ? 1 : 0;
    needed += growth.takes;
  }
  for (const Plan::Growth& growth : plan.growths) {
    for (const i32 page : dropped_by(growth)) ++holders_[page];
    if (growth.copies) ++holders_[growth.sequence->pages.back()];
  }
  if (needed + plan.copies > available) {
    check.fail<CacheFull>("the step needs {} pages, but {} of {} are free", needed + plan.copies,
                          available, holders_.size());
  }
}

Plan Ledger::plan(const Checks& check, std::span<const std::int64_t> seqs,
                  std::span<const std::int64_t> lengths,
                  std::span<const std::vector<std::int64_t>> parents) {
  if (lengths.size() != seqs.size()) {
    check.fail("lengths has {} entries, expected {} as seqs has", lengths.size(), seqs.size());
  }
  if (!parents.empty() && parents.size() != seqs.size()) {
    check.fail("parents has {} entries, expected {} as seqs has", parents.size(), seqs.size());
  }
  if (std::ssize(seqs) > max_seqs_) {
    check.fail("the step has {} sequences, expected at most max_seqs, {}", seqs.size(), max_seqs_);
  }
  ++plans_;
  Plan plan;
  plan.growths.reserve(seqs.size());
  std::int64_t tokens = 0;
  for (std::size_t b = 0; b < seqs.size(); ++b) {
    const auto tree = parents.empty() ? std::span<const std::int64_t>() : std::span(parents[b]);
    plan.growths.push_back(plan_growth(check, seqs[b], lengths[b], tree));
    tokens += lengths[b];
  }
  if (tokens > max_tokens_) {
    check.fail("the step has {} tokens, expected at most max_step_tokens, {}", tokens, max_tokens_);
  }
  check_room(check, plan);

  plan.message_words = plan.copies_at() + plan.copies * kWordsOf<Copy>;
  for (i32 b = 0; b < std::ssize(seqs); ++b) {
    Plan::Growth& growth = plan.growths[b];
    Sequence& sequence = *growth.sequence;
    const i32 kept = static_cast<i32>(sequence.pages.size()) - growth.drops;
    const i32 pages = kept + growth.takes;
    if (pages > width_) {
      check.fail<Unsupported>(
          "sequence {} would hold {} pages, expected at most {}: raise max_seq_tokens", seqs[b],
          pages, width_);
    }
    if (std::cmp_greater(pages, sequence.pages.capacity())) {
      sequence.pages.reserve(pages + pages / 2);
    }
    if (sequence.sent_row == b && row_owners_[b] == sequence.serial) {
      const i32 same = growth.drops > 0 ? sequence.sink_end / page_size_ : kept - growth.copies;
      growth.patch_begin = std::min(sequence.sent_pages, same);
    }
    plan.message_words += pages - growth.patch_begin + std::ssize(growth.tree) * kWordsOf<Node>;
  }
  return plan;
}

/// The pages that the window has left are released already.
Entry Ledger::grow(Plan::Growth& growth, Copy*& copies) {
  Sequence& sequence = *growth.sequence;
  std::vector<i32>& pages = sequence.pages;
  if (growth.drops > 0) {
    const auto first = pages.begin() + sequence.sink_end / page_size_;
    pages.erase(first, first + growth.drops);
    sequence.dropped += growth.drops * page_size_;
  }
  if (growth.copies) {
    const i32 shared = std::exchange(pages.back(), take_page());
    --holders_[shared];
    *copies++ = {shared * page_size_, pages.back() * page_size_, sequence.places() % page_size_};
  }
  for (i32 i = 0; i < growth.takes; ++i) pages.push_back(take_page());

  // Inline, the first new token stands right behind the sinks and the rest of its window.
  const i32 beyond = std::max(sequence.length - (sequence.window - 1) - sequence.sinks, 0);
  Entry entry{};
  entry.queries = growth.tokens;
  entry.past = sequence.places();
  entry.window = sequence.window;
  entry.sinks = sequence.sinks;
  entry.sink_end = sequence.sink_end;
  entry.dropped = sequence.dropped;
  entry.rope_shift = inline_rope_ ? beyond : 0;
  entry.patch_begin = growth.patch_begin;
  entry.patch_end = static_cast<i32>(pages.size());
  sequence.length += growth.tokens;
  sequence.tree.swap(growth.tree);
  return entry;
}

StepFacts Ledger::commit(Plan& plan, i32* message) {
  for (const Plan::Growth& growth : plan.growths) release(dropped_by(growth));
  auto* copies = reinterpret_cast<Copy*>(message + plan.copies_at());
  i32* next = reinterpret_cast<i32*>(copies + plan.copies);
  StepFacts facts;
  for (Plan::Growth& growth : plan.growths) {
    const i32 b = facts.sequences;
    Sequence& sequence = *growth.sequence;
    Entry entry = grow(growth, copies);
    entry.q_begin = facts.tokens;
    entry.patch_at = static_cast<i32>(next - message);
    next = std::copy(sequence.pages.begin() + entry.patch_begin, sequence.pages.end(), next);
    i32 height = entry.queries;
    if (!is_chain(sequence.tree)) {
      entry.tree_at = static_cast<i32>(next - message);
      height = number_nodes(sequence.tree, reinterpret_cast<Node*>(next));
      next += std::ssize(sequence.tree) * kWordsOf<Node>;
    }
    entry.rope_length = entry.past + entry.dropped + height - entry.rope_shift;
    reinterpret_cast<Entry*>(message)[b] = entry;
    sequence.sent_pages = entry.patch_end;
    sequence.sent_row = b;
    row_owners_[b] = sequence.serial;
    add_to_facts(entry, facts);
  }
  return facts;
}

}  // namespace sparsetile::kv
