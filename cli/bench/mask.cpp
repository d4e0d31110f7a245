// mask-build: the block lists of a causal document mask.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "array.h"
#include "bench/workload.h"
#include "core/arithmetic.h"
#include "sparsetile/mask.h"

namespace sparsetile::cli {
namespace {

constexpr std::int64_t kTokens = 8192;
/// Longer sequences repeat them.
constexpr std::array<std::int64_t, 7> kDocumentTokens{3000, 200, 1500, 77, 900, 2048, 467};

std::vector<std::int32_t> document_ids(std::int64_t tokens) {
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; std::ssize(ids) < tokens; ++id) {
    ids.insert(ids.end(), kDocumentTokens.at(id % kDocumentTokens.size()), id);
  }
  ids.resize(tokens);
  return ids;
}

class MaskBuild : public Workload {
 public:
  MaskBuild(std::int64_t tokens, Device device)
      : shape_{.queries = tokens, .keys = tokens},
        ids_(document_ids(tokens)),
        table_(DType::kInt32, {tokens}, device),
        lists_(DType::kInt32, {block_mask_words(shape_)}, device),
        function_(masks::document(table_.tensor()) & masks::causal()) {
    table_.fill([&](std::int64_t first, std::int64_t count, void* target) {
      std::copy_n(&ids_[first], count, static_cast<std::int32_t*>(target));
    });
  }

  std::string shape() const override {
    return fmt::format("{} tokens in {} documents, blocks of 128", shape_.keys, ids_.back() + 1);
  }

  Work work() const override {
    return {.bytes = 4.0 * static_cast<double>(shape_.keys + lists_.tensor().shape[0])};
  }

  Limit limit(const CardRates& rates) const override {
    return {work().bytes / rates.copied_bytes, "memory"};
  }

  void run(void* stream) const override {
    block_mask(function_, shape_, lists_.tensor(), {}, {stream});
  }

  void poison_results() override { lists_.poison(); }

  SpotCheck check() const override {
    const std::int64_t side = ceil_div(shape_.keys, shape_.block.rows);
    std::vector<BlockKind> kinds(side * side);
    to_blocks({shape_, lists_.tensor()},
              Tensor::contiguous(kinds.data(), DType::kInt8, {1, 1, side, side}));
    for (std::int64_t i = 0; i < side * side; ++i) {
      if (kinds[i] == expected(i / side, i % side)) continue;
      return {.failure = fmt::format("block {}, {} is of the wrong kind", i / side, i % side)};
    }
    return {.rows = static_cast<int>(side), .failure = {}};
  }

 private:
  /// Ids ascend, so a block's nearest and furthest pairs decide it.
  BlockKind expected(std::int64_t row, std::int64_t column) const {
    const auto first = [&](std::int64_t block) { return block * shape_.block.rows; };
    const auto last = [&](std::int64_t block) {
      return std::min(first(block + 1), shape_.keys) - 1;
    };
    if (column > row || ids_[last(column)] < ids_[first(row)]) return BlockKind::kEmpty;
    const bool full = last(column) <= first(row) && ids_[first(column)] == ids_[last(row)];
    return full ? BlockKind::kFull : BlockKind::kPartial;
  }

  MaskShape shape_;
  std::vector<std::int32_t> ids_;
  Array table_;
  Array lists_;
  MaskFunction function_;
};

}  // namespace

std::vector<Case> mask_cases() {
  return {{"mask-build", [](Device device, Size, const Overrides& overrides) {
             return std::make_unique<MaskBuild>(overrides.keys.value_or(kTokens), device);
           }}};
}

}  // namespace sparsetile::cli
