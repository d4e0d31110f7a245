// Builds block lists on the CPU, a row of blocks at a time.

#include <algorithm>
#include <optional>

#include "core/arithmetic.h"
#include "cpu/threads.h"
#include "mask/build.h"
#include "mask/evaluator.h"

namespace sparsetile::mask {
namespace {

struct Worker {
  std::optional<Evaluator> evaluator;
  std::vector<Kind> kinds;
};

/// Sets the kinds of the blocks that exist. `row` counts packed rows, or those of sequence `b`.
void classify_row(const Build& build, const std::vector<Sequence>& all, std::int64_t b,
                  std::int64_t h, std::int64_t row, Worker& worker) {
  const Blocks& blocks = build.blocks;
  if (blocks.packed) {
    const auto first_row = [&](const Sequence& one) {
      return packed_row(blocks.row_shift, &one - all.data(), one.q_begin);
    };
    b = std::ranges::upper_bound(all, row, {}, first_row) - all.begin() - 1;
    if (b < 0) return;
    row -= first_row(all[b]);
  }
  const Sequence& one = all[b];
  const std::int64_t first = row << blocks.row_shift;
  const std::int64_t side = std::int64_t{1} << blocks.column_shift;
  if (first >= one.queries || one.keys == 0) return;
  if (build.function == nullptr) {
    for (std::int64_t column = 0; column < ceil_div(one.keys, side); ++column) {
      worker.kinds[column] = build.given.kind(b, h, row, column);
    }
    return;
  }
  if (!worker.evaluator) worker.evaluator.emplace(*build.function);
  const std::int64_t queries = std::min(std::int64_t{1} << blocks.row_shift, one.queries - first);
  worker.evaluator->classify({b, h, one.q_offset + first, queries, 0, one.keys}, side,
                             worker.kinds);
}

void store_row(const Build& build, std::int64_t at, const std::vector<Kind>& kinds) {
  const Blocks& blocks = build.blocks;
  BlockBits* const bits = blocks.bits + at * blocks.words;
  RowSpan span{};
  for (i32 word = 0; word < blocks.words; ++word) {
    BlockBits found{};
    for (int bit = 0; bit < kWordColumns; ++bit) {
      const Kind kind = kinds[word * kWordColumns + bit];
      found.visited |= static_cast<u32>(kind != Kind::kEmpty) << bit;
      found.full |= static_cast<u32>(kind == Kind::kFull) << bit;
    }
    bits[word] = found;
    extend(span, word, found.visited);
  }
  for (i32 copy = 0; copy < build.planes.batch_copies * build.planes.head_copies; ++copy) {
    const i64 target = copy_of(blocks, build.planes, at, copy);
    blocks.spans[target] = span;
    if (copy > 0) std::copy_n(bits, blocks.words, blocks.bits + target * blocks.words);
  }
}

}  // namespace

void build_on_cpu(const Build& build) {
  const Blocks& blocks = build.blocks;
  const std::vector<Sequence> all = sequences(build.batch);
  std::vector<Worker> workers(cpu::thread_count());
  cpu::parallel_for(build.rows(), static_cast<int>(workers.size()), [&](std::int64_t item, int id) {
    const std::int64_t row = item % blocks.rows;
    const std::int64_t h = item / blocks.rows % build.planes.heads;
    const std::int64_t b = item / blocks.rows / build.planes.heads;
    Worker& worker = workers[id];
    worker.kinds.assign(blocks.words * kWordColumns, Kind::kEmpty);
    classify_row(build, all, b, h, row, worker);
    store_row(build, b * blocks.batch_stride + h * blocks.head_stride + row, worker.kinds);
  });
}

}  // namespace sparsetile::mask
