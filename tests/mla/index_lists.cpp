#include "mla/index_lists.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace sparsetile::test {
namespace {

using List = std::vector<std::int64_t>;

class ListMaker {
 public:
  ListMaker(const Case& spec, Random& random)
      : spec_(spec), random_(random), first_row_(spec.spare_first_row && spec.keys > 1 ? 1 : 0) {
    rows_.resize(spec.keys - first_row_);
    std::iota(rows_.begin(), rows_.end(), first_row_);
    pool_ = distinct(spec.picks + spec.picks / 8 + 1);
  }

  /// May be shorter than `K`.
  List make(std::int64_t query) {
    switch (spec_.pattern) {
      case Picks::kDistinct:
        return distinct(spec_.picks);
      case Picks::kAbsent:
        return with_absent(distinct(spec_.picks), 3);
      case Picks::kRepeats:
        return repeating();
      case Picks::kSomeEmpty:
        return random_.one_in(2) ? List{} : distinct(spec_.picks);
      case Picks::kGaps:
        return with_gaps();
      case Picks::kOverlapping:
        return overlapping();
      case Picks::kMixed:
        return mixed(query);
      case Picks::kAscending:
        return ascending();
    }
    return {};
  }

 private:
  List distinct(std::int64_t count) {
    count = std::min<std::int64_t>(count, std::ssize(rows_));
    for (std::int64_t i = 0; i < count; ++i) {
      std::swap(rows_[i], rows_[random_.between(i, std::ssize(rows_) - 1)]);
    }
    return {rows_.begin(), rows_.begin() + count};
  }

  List with_absent(List list, std::int64_t one_in) {
    using Limits = std::numeric_limits<std::int64_t>;
    constexpr std::int64_t kWrap = std::int64_t{1} << 32;
    for (std::int64_t& index : list) {
      if (!random_.one_in(one_in)) continue;
      index = random_.pick<std::int64_t>({-1, -1, -1, -2, -spec_.keys, spec_.keys,
                                          spec_.keys + index, index + kWrap, index - kWrap, kWrap,
                                          index + kWrap / 2, Limits::min(), Limits::max()});
    }
    return list;
  }

  List repeating() {
    const List few = distinct(random_.between(1, spec_.picks / 2 + 1));
    List list(spec_.picks);
    for (std::int64_t& index : list) index = few[random_.between(0, std::ssize(few) - 1)];
    return list;
  }

  List with_gaps() {
    const std::int64_t longest_gap = std::max<std::int64_t>(200, spec_.picks / 4);
    List list;
    for (bool gap = random_.one_in(2); std::ssize(list) < spec_.picks; gap = !gap) {
      const List run =
          gap ? List(random_.between(64, longest_gap), -1) : distinct(random_.between(1, 40));
      list.insert(list.end(), run.begin(), run.end());
    }
    return list;
  }

  List overlapping() {
    if (random_.one_in(16)) return {};
    List list = pool_;
    random_.shuffle(list);
    return with_absent(list, 16);
  }

  /// The runs do not line up with the GPU's tiles, so some tiles hold two kinds.
  List mixed(std::int64_t query) {
    const std::int64_t run = query * 2 / (3 * tile_queries(spec_));
    if (run % 2 == 1) return distinct(spec_.picks);
    List list = overlapping();
    if (run % 4 == 2 && !list.empty() && random_.one_in(2)) {
      const std::int64_t last = std::min<std::int64_t>(spec_.picks, std::ssize(list)) - 1;
      list[random_.between(0, last)] = list[random_.between(0, last)];
    }
    return list;
  }

  List ascending() {
    List list = distinct(spec_.picks);
    std::ranges::sort(list);
    return list;
  }

  const Case& spec_;
  Random& random_;
  std::int64_t first_row_;
  List rows_;
  List pool_;
};

}  // namespace

void fill_index_lists(const Case& spec, Random& random, Array& indices) {
  ListMaker maker(spec, random);
  for (std::int64_t number = 0; number < indices.rows(); ++number) {
    // With no rows at all, index 0 is out of range like any other.
    List list = spec.keys == 0 ? List{0, 1} : maker.make(number / spec.groups);
    list.resize(spec.picks, -1);
    for (std::int64_t entry = 0; entry < spec.picks; ++entry) {
      indices.set_integer(number * spec.picks + entry, list[entry]);
    }
  }
}

}  // namespace sparsetile::test
