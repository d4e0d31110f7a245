// The ledger between steps.

#include "kv_cache/ledger.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "mask/kernels/captures.h"

namespace sparsetile::kv {
namespace {

/// A sequence always holds its sinks and its window, so it must at this length too.
void check_history(const Checks& check, std::int64_t seq, const Sequence& sequence,
                   std::int64_t length) {
  const i64 shortest = i64{sequence.sink_end} + sequence.dropped + sequence.window;
  if (sequence.dropped == 0 || length <= sequence.sink_end || length >= shortest) return;
  check.fail(
      "the window of sequence {} at length {} reaches into freed history, expected a length of at "
      "least {}, or at most {}",
      seq, length, shortest, sequence.sink_end);
}

}  // namespace

bool is_chain(std::span<const i32> parents) {
  for (i32 i = 0; i < std::ssize(parents); ++i) {
    if (parents[i] != i - 1) return false;
  }
  return true;
}

Ledger::Ledger(const Tables& tables, std::int64_t num_pages, bool inline_rope)
    : page_size_(tables.page_size),
      max_seqs_(tables.max_seqs),
      max_tokens_(tables.max_tokens),
      width_(tables.width),
      inline_rope_(inline_rope),
      holders_(num_pages),
      free_(num_pages),
      row_owners_(tables.max_seqs) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

std::vector<Copy> Ledger::adopt(const Checks& check, const Ledger& source) {
  const std::int64_t used = std::ssize(source.holders_) - source.free_pages();
  if (used > free_pages()) {
    check.fail<CacheFull>("the sequences hold {} pages, but num_pages is {}", used, free_pages());
  }
  std::vector<Copy> copies;
  std::vector<i32> renumbered(source.holders_.size());
  for (i32 page = 0; page < std::ssize(renumbered); ++page) {
    if (source.holders_[page] == 0) continue;
    renumbered[page] = take_page();
    holders_[renumbered[page]] = source.holders_[page];
    copies.push_back({page * page_size_, renumbered[page] * page_size_, page_size_});
  }
  sequences_ = source.sequences_;
  serials_ = source.serials_;
  plans_ = source.plans_;
  for (auto& [seq, sequence] : sequences_) {
    sequence.sent_pages = 0;
    for (i32& page : sequence.pages) page = renumbered[page];
  }
  return copies;
}

const Sequence& Ledger::find(const Checks& check, std::int64_t seq) const {
  const auto found = sequences_.find(seq);
  if (found == sequences_.end()) {
    check.fail("there is no sequence {}, expected one that was added or forked", seq);
  }
  return found->second;
}

Sequence& Ledger::change(const Checks& check, std::int64_t seq) {
  return const_cast<Sequence&>(find(check, seq));
}

void Ledger::check_unused(const Checks& check, std::int64_t seq) const {
  if (sequences_.contains(seq)) {
    check.fail("sequence {} exists already, expected a new number", seq);
  }
}

i32 Ledger::pages_for(std::int64_t places) const {
  return static_cast<i32>(ceil_div<std::int64_t>(places, page_size_));
}

i32 Ledger::slot_at(const Sequence& sequence, i32 place) const {
  return sequence.pages[place / page_size_] * page_size_ + place % page_size_;
}

i32 Ledger::take_page() {
  const i32 page = free_.back();
  free_.pop_back();
  holders_[page] = 1;
  return page;
}

void Ledger::release(std::span<const i32> pages) {
  // In reverse, so that they are taken again in the same order.
  for (auto i = std::ssize(pages) - 1; i >= 0; --i) {
    if (--holders_[pages[i]] == 0) free_.push_back(pages[i]);
  }
}

void Ledger::truncate(Sequence& sequence, i32 length) {
  const i32 nodes = static_cast<i32>(sequence.tree.size()) - (sequence.length - length);
  sequence.tree.resize(std::max(nodes, 0));
  sequence.length = length;
  if (length <= sequence.sink_end) sequence.dropped = 0;
  const i32 pages = pages_for(sequence.places());
  release(std::span(sequence.pages).subspan(pages));
  sequence.pages.resize(pages);
  sequence.sent_pages = std::min(sequence.sent_pages, pages);
}

void Ledger::add(std::int64_t seq, const SequenceOptions& options) {
  constexpr Checks kCheck("add");
  check_unused(kCheck, seq);
  const std::int64_t window = options.window.value_or(kNoWindow);
  if (window < 1) kCheck.fail("window is {}, expected at least 1 token, or none", window);
  if (options.sinks < 0) kCheck.fail("sinks is {}, expected at least 0", options.sinks);
  if (options.sinks > 0 && !options.window) {
    kCheck.fail("sinks is {} without a window, expected a window too", options.sinks);
  }
  // No sequence holds more tokens, so these limits change nothing.
  Sequence sequence;
  sequence.window = static_cast<i32>(std::min<std::int64_t>(window, kNoWindow));
  sequence.sinks = static_cast<i32>(std::min<std::int64_t>(options.sinks, mask::kMaxLength));
  sequence.sink_end = round_up(sequence.sinks, page_size_);
  sequence.serial = ++serials_;
  sequences_.emplace(seq, std::move(sequence));
}

void Ledger::fork(std::int64_t parent, std::int64_t child, std::optional<std::int64_t> position) {
  constexpr Checks kCheck("fork");
  const Sequence& source = find(kCheck, parent);
  check_unused(kCheck, child);
  const std::int64_t length = position.value_or(source.length);
  if (length < 0 || length > source.length) {
    kCheck.fail("position is {}, expected from 0 to {}, the length of sequence {}", length,
                source.length, parent);
  }
  const std::int64_t tree_begin = source.length - std::ssize(source.tree);
  if (length > tree_begin && !is_chain(source.tree)) {
    kCheck.fail("sequence {} has a draft tree from position {}: accept a leaf, or fork before it",
                parent, tree_begin);
  }
  check_history(kCheck, parent, source, length);
  Sequence& copy = sequences_.emplace(child, source).first->second;
  copy.serial = ++serials_;
  copy.tree.clear();
  for (const i32 page : copy.pages) ++holders_[page];
  truncate(copy, static_cast<i32>(length));
}

void Ledger::pop(std::int64_t seq, std::int64_t count) {
  constexpr Checks kCheck("pop");
  Sequence& sequence = change(kCheck, seq);
  if (count < 0 || count > sequence.length) {
    kCheck.fail("the count is {}, expected from 0 to {}, the length of sequence {}", count,
                sequence.length, seq);
  }
  check_history(kCheck, seq, sequence, sequence.length - count);
  truncate(sequence, static_cast<i32>(sequence.length - count));
}

void Ledger::remove(std::int64_t seq) {
  release(find(Checks("remove"), seq).pages);
  sequences_.erase(seq);
}

std::vector<i32> Ledger::path_to(const Checks& check, std::int64_t seq, std::int64_t leaf) const {
  const std::vector<i32>& tree = find(check, seq).tree;
  if (tree.empty()) {
    check.fail("sequence {} has no draft tree, expected one from begin's parents", seq);
  }
  if (leaf < -1 || leaf >= std::ssize(tree)) {
    check.fail("leaf is {}, expected from 0 to {}, or -1 for none", leaf, tree.size() - 1);
  }
  std::vector<i32> path;
  for (auto node = static_cast<i32>(leaf); node >= 0; node = tree[node]) path.push_back(node);
  std::ranges::reverse(path);
  return path;
}

// No other sequence sees these slots: a fork takes none of a tree that needs a copy.
std::vector<Copy> Ledger::copies_for(std::int64_t seq, std::span<const i32> path) const {
  const Sequence& sequence = sequences_.at(seq);
  const i32 past = sequence.places() - static_cast<i32>(sequence.tree.size());
  std::vector<Copy> copies;
  for (i32 depth = 0; depth < std::ssize(path); ++depth) {
    if (path[depth] == depth) continue;
    copies.push_back({slot_at(sequence, past + path[depth]), slot_at(sequence, past + depth), 1});
  }
  return copies;
}

void Ledger::keep_path(std::int64_t seq, i32 nodes) {
  Sequence& sequence = sequences_.at(seq);
  truncate(sequence, sequence.length - static_cast<i32>(sequence.tree.size()) + nodes);
  sequence.tree.clear();
}

i32 Ledger::readable(const Sequence& sequence) {
  return std::min(sequence.places(), sequence.sinks + sequence.window);
}

void Ledger::readable_slots(const Sequence& sequence, i32* slots) const {
  const i32 count = readable(sequence);
  const i32 skipped = sequence.places() - count;
  for (i32 i = 0; i < count; ++i) {
    slots[i] = slot_at(sequence, i < sequence.sinks ? i : i + skipped);
  }
}

}  // namespace sparsetile::kv
