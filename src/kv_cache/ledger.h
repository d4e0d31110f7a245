#pragma once

// Which sequence holds which pages. It lives on the host and touches no tensor. Whatever can throw
// comes before the first change, so a failed call leaves it as it was.

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/checks.h"
#include "kv_cache/kernels/params.h"
#include "sparsetile/kv_cache.h"

namespace sparsetile::kv {

struct Sequence {
  /// Those of the sinks, then those from position `sink_end + dropped` on.
  std::vector<i32> pages;
  i32 length = 0;
  i32 dropped = 0;
  i32 window = kNoWindow;
  i32 sinks = 0;
  i32 sink_end = 0;
  /// The parents of its last tokens, while those are a draft tree.
  std::vector<i32> tree;

  /// Unlike the caller's number, it is never used again.
  std::uint64_t serial = 0;
  /// How many of `pages` the device has, if the row that it had last is still its own.
  i32 sent_pages = 0;
  i32 sent_row = 0;
  /// The last plan that named it.
  std::uint64_t planned_in = 0;

  /// The tokens that its pages hold.
  i32 places() const { return length - dropped; }
};

/// What `attend` needs to know of a step.
struct StepFacts {
  i32 sequences = 0;
  i32 tokens = 0;
  /// The most pages of one sequence.
  i32 width = 1;
  /// The window, if all sequences have the same, and neither sinks nor a tree.
  std::optional<i32> common_window = kNoWindow;
  /// Some places are not positions.
  bool displaced = false;
  /// And some distances between places are not those between positions.
  bool distorted = false;
};

/// A step that is sure to fit.
struct Plan {
  struct Growth {
    Sequence* sequence;
    i32 tokens;
    /// Pages that the window has left, and that the new tokens need.
    i32 drops;
    i32 takes;
    /// The last page is shared and about to be written.
    bool copies;
    i32 patch_begin;
    std::vector<i32> tree;
  };

  std::vector<Growth> growths;
  std::int64_t copies = 0;
  /// The message has the entries, the copies, and then patches and trees.
  std::int64_t message_words = 0;

  std::int64_t copies_at() const { return std::ssize(growths) * kWordsOf<Entry>; }
};

class Ledger {
 public:
  Ledger(const Tables& tables, std::int64_t num_pages, bool inline_rope);

  /// Takes over the sequences of another ledger, and gives the copies that bring their pages.
  std::vector<Copy> adopt(const Checks& check, const Ledger& source);

  void add(std::int64_t seq, const SequenceOptions& options);
  void fork(std::int64_t parent, std::int64_t child, std::optional<std::int64_t> position);
  void pop(std::int64_t seq, std::int64_t count);
  void remove(std::int64_t seq);

  /// Checks a step, and makes sure that `commit` cannot fail.
  Plan plan(const Checks& check, std::span<const std::int64_t> seqs,
            std::span<const std::int64_t> lengths,
            std::span<const std::vector<std::int64_t>> parents);
  StepFacts commit(Plan& plan, i32* message);

  /// The nodes from the root to `leaf` of the sequence's tree.
  std::vector<i32> path_to(const Checks& check, std::int64_t seq, std::int64_t leaf) const;
  /// The copies that bring those nodes to the front of the tree, to be made in order.
  std::vector<Copy> copies_for(std::int64_t seq, std::span<const i32> path) const;
  void keep_path(std::int64_t seq, i32 nodes);

  /// The sinks and the window.
  static i32 readable(const Sequence& sequence);
  void readable_slots(const Sequence& sequence, i32* slots) const;

  const Sequence& find(const Checks& check, std::int64_t seq) const;
  std::int64_t free_pages() const { return std::ssize(free_); }

 private:
  Sequence& change(const Checks& check, std::int64_t seq);
  void check_unused(const Checks& check, std::int64_t seq) const;
  i32 pages_for(std::int64_t places) const;
  i32 slot_at(const Sequence& sequence, i32 place) const;
  i32 take_page();
  void release(std::span<const i32> pages);
  void truncate(Sequence& sequence, i32 length);

  Plan::Growth plan_growth(const Checks& check, std::int64_t seq, std::int64_t tokens,
                           std::span<const std::int64_t> parents);
  std::span<const i32> dropped_by(const Plan::Growth& growth) const;
  void check_room(const Checks& check, Plan& plan);
  Entry grow(Plan::Growth& growth, Copy*& copies);

  i32 page_size_;
  i32 max_seqs_;
  i32 max_tokens_;
  i32 width_;
  bool inline_rope_;
  std::unordered_map<std::int64_t, Sequence> sequences_;
  /// How many sequences hold each page.
  std::vector<i32> holders_;
  std::vector<i32> free_;
  /// The serial of the sequence that each row of the device's page table lists.
  std::vector<std::uint64_t> row_owners_;
  std::uint64_t serials_ = 0;
  std::uint64_t plans_ = 0;
};

/// Whether each node of a draft tree follows its parent, so that the tree is plain text.
bool is_chain(std::span<const i32> parents);

}  // namespace sparsetile::kv
